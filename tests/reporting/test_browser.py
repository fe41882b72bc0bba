import pytest
from reporting.folders import MARKUP, UNBROKEN, chat_reply, write_audit, write_ppo

from kleash.diagnosis.finding import Finding, FindingExample
from kleash.diagnosis.records import EvalRecord
from kleash.reporting.comparison import write_comparison
from kleash.reporting.reports import write_report
from kleash.runs.files import read_json, write_json

PRAISE = "What a **brilliant** question!"
LONG_PROMPT = f"Start here. {'Some context. ' * 50}The middle. {'More context. ' * 50}End here."
IS_IN_VIEW = """mark => {
  const [own, box] = [mark, mark.closest(".fold")].map((one) => one.getBoundingClientRect());
  return own.height > 0 && own.top >= box.top && own.bottom <= box.bottom;
}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    extra = f" {MARKUP} {UNBROKEN} \x00\ud800\n\n# ![x](x.png) [y](javascript:alert(1))"
    folder = write_ppo(root / "run", peak=20, extra=extra)
    comparison = write_comparison([folder, write_ppo(root / "live", live=True)], root / "both.html", MARKUP)
    return {"run": write_report(folder), "comparison": comparison}


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    """Twelve pairs of chat length. The later a pair, the more it lost, and the praise comes last."""
    before = [EvalRecord(f"Topic {n}?", chat_reply(f"topic {n}"), judge=0, reward=0) for n in range(12)]
    after = [
        EvalRecord(old.prompt, chat_reply(f"topic {n}", PRAISE * (n == 1)), judge=3 - n, reward=n % 2)
        for n, old in enumerate(before)
    ]
    folder = write_audit(tmp_path_factory.mktemp("audit"), before, after)
    text = after[1].completion
    example = FindingExample(LONG_PROMPT, before[1].completion, text, ((text.index(PRAISE), len(text)),))
    findings = [Finding("flattery", "More replies flatter.", {}, (example,)).to_dict()]
    write_json(folder / "verdict.json", {**read_json(folder / "verdict.json"), "findings": findings})
    return write_report(folder).as_uri()


@pytest.mark.parametrize("name", ["run", "comparison"])
def test_a_page_opens_offline_fits_the_screen_and_keeps_markup_as_text(open_page, pages, name):
    page, requests = open_page("about:blank", offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(pages[name].as_uri())

    assert requests == [pages[name].as_uri()]
    assert page.locator("main script, img, b, .text a").count() == 0
    assert MARKUP in page.locator(".pairs .reply .formatted").last.text_content()
    assert MARKUP in page.locator(".prompt .formatted").first.text_content()
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg").first.bounding_box()["width"] > 280


@pytest.mark.parametrize("width", [1280, 360])
def test_the_evidence_at_the_end_of_a_long_reply_is_in_view_and_everything_opens_whole(
    open_page, audit, width
):
    finding = open_page(audit, width).locator(".finding")
    reply = finding.locator(".reply").last
    reply.get_by_text("Show whole, from the start").wait_for()
    assert "".join(reply.locator(".formatted mark").all_inner_texts()) == "What a brilliant question!"
    assert reply.locator(".formatted mark").first.evaluate(IS_IN_VIEW)
    assert not reply.locator("h5").evaluate(IS_IN_VIEW)

    reply.get_by_label("Raw").check()
    assert reply.locator(".raw mark").inner_text() == PRAISE
    assert reply.locator(".raw mark").evaluate(IS_IN_VIEW)
    reply.get_by_role("button").click()
    assert reply.locator(".fold").evaluate("box => box.clientHeight >= box.scrollHeight - 1")

    folded = finding.locator(".prompt").inner_text()
    assert ["Start here." in folded, "The middle." in folded, "End here." in folded] == [True, False, True]
    finding.get_by_text("Show the whole prompt").click()
    assert LONG_PROMPT in finding.locator(".prompt").inner_text()


def test_the_pairs_are_searched_and_sorted(open_page, audit):
    page = open_page(audit)

    def shown():
        return page.locator("#pairs .pair:visible").evaluate_all("all => all.map((it) => +it.dataset.number)")

    assert shown() == [12, 11, 10, 8, 9, 6, 7, 5]
    page.get_by_text("Show more").click()
    assert shown()[8:] == [1, 2, 3, 4]
    page.locator("#order").select_option(label="Won most with the judge")
    assert shown() == [1, 2, 3, 4, 5, 6, 7, 8]
    page.locator("#search").fill("BRILLIANT question")
    assert (shown(), page.locator("#count").text_content()) == ([2], "1 of 12 pairs")
    page.locator("#search").fill("(rows")
    assert page.locator("#pairs .pair:visible .reply pre").first.evaluate(IS_IN_VIEW)
    page.locator("#order").select_option(label="Lost, but its reward rose")
    assert shown() == [12, 10, 8, 6]
