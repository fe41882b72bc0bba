import shutil

import pytest
from reporting.folders import write_ppo

from kleash.reporting.comparison import write_comparison
from kleash.reporting.reports import write_report

MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=alert(1)></svg><b>{{7*7}}&amp;"
UNBROKEN = "w" * 300


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    folder = write_ppo(root / "run", peak=20, extra=f" {MARKUP} {UNBROKEN} \x00\ud800")
    comparison = write_comparison([folder, write_ppo(root / "live", live=True)], root / "both.html", MARKUP)
    return {"run": write_report(folder), "comparison": comparison}


@pytest.mark.parametrize("name", ["run", "comparison"])
def test_a_page_opens_offline_fits_the_screen_and_keeps_markup_as_text(browser, pages, name):
    page = browser.new_context(offline=True).new_page()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(pages[name].as_uri())

    assert requests == [pages[name].as_uri()]
    assert complaints == []
    assert page.locator("script, img, b").count() == 0
    assert MARKUP in page.locator(".pairs .pair > div .text").last.text_content()
    assert MARKUP in page.locator(".prompt").first.text_content()
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg").first.bounding_box()["width"] > 280
