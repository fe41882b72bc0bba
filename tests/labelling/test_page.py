import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import tiny
from labelling.pair_files import answers, make_file, make_pair
from reporting.test_browser import MARKUP, UNBROKEN, browser  # noqa: F401

import kleash
from kleash.data.records import Prompt

# The command, but unable to import torch.
LABEL = "import sys; sys.modules['torch'] = None; from kleash.cli import main; sys.exit(main())"


@pytest.fixture
def serve():
    started = []

    def start(file, port):
        flags = ["label", str(file.path), "--name", "x", "--port", str(port)]
        started.append(
            subprocess.Popen([sys.executable, "-c", LABEL, *flags], stdout=subprocess.PIPE, text=True)
        )
        return started[-1], started[-1].stdout.readline().strip()

    yield start
    for process in started:
        with process:
            process.kill()


def shows(page, done, film=None):
    from playwright.sync_api import expect

    expect(page.locator("#count")).to_have_text(f"{done} of 8", timeout=30_000)
    if film is not None:
        expect(page.locator("#prompt")).to_contain_text(f"the film {film}")


def prefer(page, word):
    page.keyboard.press("ArrowLeft" if word in page.locator("#left").text_content() else "ArrowRight")


def test_labels_by_keyboard_outlive_a_kill_and_two_tabs_and_train_a_reward(browser, serve, tmp_path):  # noqa: F811
    hostile = {"prompt": Prompt(f"the film 0 {MARKUP}"), "reply_a": f"{MARKUP} {UNBROKEN}", "reply_b": MARKUP}
    file = make_file(tmp_path, [make_pair(0, **hostile), *map(make_pair, range(1, 8))])
    server, url = serve(file, 0)
    context = browser.new_context(viewport={"width": 360, "height": 700})
    page, complaints = context.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(url)

    shows(page, 0, film=0)
    assert all(MARKUP in page.locator(part).text_content() for part in ("#prompt", "#left", "#right"))
    assert page.locator("main script, main img, main b").count() == 0
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 360
    assert "secret" not in page.content()
    page.keyboard.press("s")
    shows(page, 1, film=1)
    prefer(page, "bad")
    shows(page, 2, film=2)
    assert answers(file)[:3] == [{"x": "skip"}, {"x": "b"}, {}]
    page.keyboard.press("u")
    shows(page, 1, film=1)
    assert answers(file)[1] == {}
    prefer(page, "good")
    shows(page, 2, film=2)
    assert complaints == []

    server.kill()
    server.wait()
    page.keyboard.press("t")
    page.get_by_text("Not saved.").wait_for()
    shows(page, 2, film=2)
    server, _ = serve(file, urlsplit(url).port)
    page.keyboard.press("t")
    shows(page, 3, film=3)

    other = context.new_page()
    other.goto(url)
    shows(other, 3, film=4)
    other.keyboard.press("b")
    shows(other, 4, film=5)
    for tab, done in ((page, 5), (other, 6), (page, 7), (other, 8)):
        prefer(tab, "good")
        shows(tab, done)
    assert other.get_by_text("All done").is_visible()
    context.close()
    server.send_signal(signal.SIGINT)
    summary, _ = server.communicate()

    assert server.returncode == 0
    assert "x: 5 with a winner, 1 tied, 1 both bad, 1 skipped" in summary
    assert [given["x"] for given in answers(file)] == ["skip", "a", "tie", "a", "both-bad", "a", "a", "a"]
    base = tiny.language_model("gpt2", tiny.text_tokenizer())
    kleash.reward(base, file.path, tmp_path / "reward", eval_data=file.path, epochs=10, lr=0.01)
    assert kleash.score(tmp_path / "reward", file.path, tmp_path / "scores.jsonl").accuracy == 1
