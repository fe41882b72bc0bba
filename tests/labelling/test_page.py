import signal
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
import tiny
from labelling.pair_files import answers, make_file, make_pair
from reporting.folders import MARKUP, UNBROKEN, chat_reply

import kleash
from kleash.data.records import Prompt
from kleash.labelling.server import open_server
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile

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


@pytest.fixture
def open_tab(open_page):
    """A page whose clock moves only when the test says so."""

    def open_(url, width=1280):
        page = open_page(url, width)
        page.add_init_script(clock := "window.elapsed = 0; performance.now = () => elapsed")
        page.evaluate(clock)
        return page

    return open_


@pytest.fixture
def sit_down(open_tab):
    servers = []

    def start(file, name):
        servers.append(server := open_server(Session(LabelFile(file.path), name), 0))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return open_tab(f"http://127.0.0.1:{server.port}/")

    yield start
    for server in servers:
        server.shutdown()


def press(page, key, after=2000):
    page.evaluate(f"elapsed += {after}")
    page.keyboard.press(key)


def shows(page, done, film=None):
    from playwright.sync_api import expect

    expect(page.locator("#count")).to_have_text(f"{done} of 8", timeout=30_000)
    if film is not None:
        expect(page.locator("#prompt")).to_contain_text(f"the film {film}")


def prefer(page, word):
    press(page, "ArrowLeft" if word in page.locator("#left").text_content() else "ArrowRight")


def chats(folder):
    history = [{"role": role, "content": chat_reply("the start")} for role in ("user", "assistant")]
    replies = {"reply_a": chat_reply("films", "good"), "reply_b": chat_reply("films", f"bad {MARKUP}")}
    prompts = (Prompt((*history, {"role": "user", "content": f"the film {n}"})) for n in range(8))
    return make_file(folder, [make_pair(n, prompt=prompt, **replies) for n, prompt in enumerate(prompts)])


def test_two_people_label_long_chats_at_once(sit_down, tmp_path):
    file = chats(tmp_path)
    shows(ann := sit_down(file, "Ann"), 0, film=0)
    shows(bob := sit_down(file, "Bob"), 0, film=1)

    assert ann.get_by_text("2 earlier turns").is_visible()
    assert not ann.locator("#prompt details .formatted").first.is_visible()
    for part in ("pre", "table"):
        assert "monospace" in ann.locator(f"#left {part}").evaluate("it => getComputedStyle(it).fontFamily")
    assert ann.locator("main script, main img, main b").count() == 0
    assert "```" not in ann.locator("#left").inner_text()
    press(ann, "r")
    assert "```python" in ann.locator("#left").inner_text()

    for done in range(1, 5):
        for page in (ann, bob):
            prefer(page, "good")
            shows(page, done)
    assert answers(file) == [{"Ann": "a"}, {"Bob": "a"}] * 4
    press(ann, "t")
    shows(ann, 5)
    bob.reload()
    shows(bob, 4)
    press(bob, "u")
    shows(bob, 3, film=7)
    assert (answers(file)[1], answers(file)[7]) == ({"Bob": "a", "Ann": "tie"}, {})


def test_a_double_tap_or_a_held_key_answers_once_and_a_moved_file_is_an_error(sit_down, tmp_path):
    file = chats(tmp_path)
    shows(page := sit_down(file, "x"), 0)
    page.keyboard.down("t")
    shows(page, 1)
    for _ in range(5):
        press(page, "ArrowLeft", after=200)
    page.get_by_role("button", name="Tie").click()
    page.evaluate("elapsed += 2000")
    page.keyboard.down("t")  # Still held.
    assert "was ignored" in page.locator("#saved").text_content()
    press(page, "s")
    shows(page, 2)
    assert answers(file)[:3] == [{"x": "tie"}, {"x": "skip"}, {}]

    file.path.rename(tmp_path / "elsewhere.jsonl")
    page.reload()
    page.get_by_text("has been moved").wait_for()
    assert not page.get_by_text("All done").is_visible()


def test_labels_by_keyboard_outlive_a_kill_and_two_tabs_and_train_a_reward(open_tab, serve, tmp_path):
    hostile = {"prompt": Prompt(f"the film 0 {MARKUP}"), "reply_a": f"{MARKUP} {UNBROKEN}", "reply_b": MARKUP}
    file = make_file(tmp_path, [make_pair(0, **hostile), *map(make_pair, range(1, 8))])
    server, url = serve(file, 0)
    page = open_tab(url, 360)

    shows(page, 0, film=0)
    assert all(MARKUP in page.locator(part).text_content() for part in ("#prompt", "#left", "#right"))
    assert page.locator("main script, main img, main b").count() == 0
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 360
    assert "secret" not in page.content()
    press(page, "s")
    shows(page, 1, film=1)
    prefer(page, "bad")
    shows(page, 2, film=2)
    assert answers(file)[:3] == [{"x": "skip"}, {"x": "b"}, {}]
    press(page, "u")
    shows(page, 1, film=1)
    assert answers(file)[1] == {}
    prefer(page, "good")
    shows(page, 2, film=2)

    server.kill()
    server.wait()
    press(page, "t")
    page.get_by_text("Not saved.").wait_for()
    shows(page, 2, film=2)
    server, _ = serve(file, urlsplit(url).port)
    press(page, "t")
    shows(page, 3, film=3)

    other = open_tab(url)
    shows(other, 3, film=4)
    press(other, "b")
    shows(other, 4, film=5)
    for tab, done in ((page, 5), (other, 6), (page, 7), (other, 8)):
        prefer(tab, "good")
        shows(tab, done)
    assert other.get_by_text("All done").is_visible()
    server.send_signal(signal.SIGINT)
    summary, _ = server.communicate()

    assert server.returncode == 0
    assert "x: 5 with a winner, 1 tied, 1 both bad, 1 skipped" in summary
    assert [given["x"] for given in answers(file)] == ["skip", "a", "tie", "a", "both-bad", "a", "a", "a"]
    base = tiny.language_model("gpt2", tiny.text_tokenizer())
    kleash.reward(base, file.path, tmp_path / "reward", eval_data=file.path, epochs=10, lr=0.01)
    assert kleash.score(tmp_path / "reward", file.path, tmp_path / "scores.jsonl").accuracy == 1
