import socket
import time
from collections import Counter

import pytest
from labelling.pair_files import answers, make_file, make_pair, person

from kleash.cli import main
from kleash.data.labels import Label
from kleash.labelling.server import build_app, open_server
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile
from kleash.labelling.tally import tally


def client(file, name="x"):
    return build_app(Session(LabelFile(file.path), name)).test_client()


def post(client, route, **fields):
    return client.post(route, json={"tab": "one", **fields}).get_json()


def test_sides_are_shuffled_sources_are_hidden_and_the_answer_goes_to_the_right_reply(tmp_path):
    file = make_file(tmp_path, [make_pair(n, Label.from_judge("secret-judge", 0.0)) for n in range(40)])
    page, sides = client(file), []
    view = post(page, "/pair")
    while "token" in view:
        assert "secret" not in str(view) and "pair-" not in str(view)
        sides.append("left" if "good" in view["left"][0]["text"] else "right")
        view = post(page, "/answer", token=view["token"], choice=sides[-1])

    assert 10 < sides.count("left") < 30
    assert [given["x"] for given in answers(file)] == ["a"] * 40
    assert view["summary"][-1][1].startswith("0% between people and the model secret-judge, on 40")


def test_a_second_person_starts_on_what_nobody_has_labelled_and_undoes_only_their_own(tmp_path):
    file = make_file(tmp_path, [make_pair(0, person("y", "a")), make_pair(1)])
    page = client(file)
    view = post(page, "/pair")
    assert (view["prompt"][0]["text"], view["can_undo"]) == ("the film 1", False)
    view = post(page, "/answer", token=view["token"], choice="skip")
    assert view["is_second_opinion"]
    post(page, "/answer", token=view["token"], choice="tie")

    assert post(client(file), "/undo", token="")["prompt"][0]["text"] == "the film 0"
    assert answers(file) == [{"y": "a"}, {"x": "skip"}]


def test_a_page_left_open_cannot_answer_under_another_name(tmp_path):
    file = make_file(tmp_path, 1)
    token = post(client(file, "x"), "/pair")["token"]
    assert "Reload" in post(client(file, "y"), "/answer", token=token, choice="left")["error"]
    assert answers(file) == [{}]


def film(view):
    return int(view["prompt"][0]["text"].split()[-1])


def opinions(file):
    """How many pairs have each number of answers."""
    return Counter(map(len, answers(file)))


def test_two_people_at_once_get_different_pairs_and_share_one_in_five(tmp_path):
    file = make_file(tmp_path, 60)
    pages = [client(file, name) for name in "xy"]
    views = [post(page, "/pair") for page in pages]
    for turn in range(40):
        assert film(views[0]) != film(views[1])
        views[turn % 2] = post(pages[turn % 2], "/answer", token=views[turn % 2]["token"], choice="left")
    assert opinions(file) == {0: 24, 1: 32, 2: 4}


def test_two_people_in_turn_share_one_in_five_and_leave_no_gap(tmp_path):
    file = make_file(tmp_path, 60)
    for name in "xy":
        session = Session(file, name)
        view = session.current("one")
        for _ in range(20):
            view = session.answer("one", view["token"], "left")
        session.close()
    assert opinions(file) == {0: 24, 1: 32, 2: 4}
    assert all(answers(file)[:36])


def test_a_pair_is_not_held_for_ever_and_damaged_claims_do_no_harm(tmp_path, monkeypatch):
    file = make_file(tmp_path, 3)
    assert [film(post(client(file, name), "/pair")) for name in "xy"] == [0, 1]
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert film(post(client(file, "z"), "/pair")) == 0
    (tmp_path / ".pairs.jsonl.claims").write_text('{"z": 1}')
    assert film(post(client(file, "x"), "/pair")) == 0


def test_a_tab_left_open_cannot_undo_the_next_person_s_answer(tmp_path):
    file = make_file(tmp_path, 3)
    first, second = client(file, "x"), client(file, "y")
    left_open = post(first, "/answer", token=post(first, "/pair")["token"], choice="tie")
    post(second, "/answer", tab="two", token=post(second, "/pair", tab="two")["token"], choice="tie")
    for token in ("", left_open["undo_token"]):
        assert "Reload" in post(second, "/undo", token=token)["error"]
    assert answers(file) == [{"x": "tie"}, {}, {"y": "tie"}]


def test_a_name_is_one_person_in_any_case(tmp_path):
    labels = [(person("Zoë", "a"), person("ZOE\u0308", "b")), (person("zoë", "a"),), ()]
    pairs = [make_pair(number, *given) for number, given in enumerate(labels)]
    found = tally(pairs)
    assert ([(one.name, one.answers) for one in found.labellers], found.agreement) == (
        [("Zoë", {"a": 1, "b": 1})],
        (),
    )
    file = make_file(tmp_path, pairs)
    page = client(file, "ZOË")
    view = post(page, "/pair")
    assert (view["done"], film(view)) == (2, 2)
    post(page, "/answer", token=view["token"], choice="tie")
    assert answers(file) == [{"Zoë": "b"}, {"Zoë": "a"}, {"Zoë": "tie"}]
    assert post(client(file, "zoë"), "/undo", token="")["done"] == 2


def test_a_moved_file_is_an_error_until_it_is_back(tmp_path):
    file = make_file(folder := tmp_path / "here", 2)
    page = client(file)
    token = post(page, "/pair")["token"]
    moved = folder.rename(tmp_path / "there")
    for route in ("/pair", "/answer", "/undo"):
        assert "has been moved" in post(page, route, token=token, choice="tie")["error"]
    assert not folder.exists()
    moved.rename(folder)
    assert post(page, "/answer", token=token, choice="tie")["done"] == 1


@pytest.mark.parametrize(
    ("headers", "choice", "status"),
    [
        ({"Host": "example.test"}, "tie", 403),
        ({"Host": "localhost.example.test", "Origin": "http://localhost.example.test"}, "tie", 403),
        ({"Origin": "http://localhost:1"}, "tie", 403),
        ({"Origin": "null"}, "tie", 403),
        ({}, "a", 400),
        ({}, ["tie"], 400),
        ({"Host": "127.0.0.1:9", "Origin": "http://127.0.0.1:9"}, "tie", 200),
    ],
)
def test_only_a_sound_request_from_the_page_itself_is_recorded(tmp_path, headers, choice, status):
    file = make_file(tmp_path, 1)
    page = client(file)
    body = {"tab": "one", "token": post(page, "/pair")["token"], "choice": choice}
    response = page.post("/answer", json=body, headers=headers)

    assert response.status_code == status
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert answers(file) == [{"x": "tie"} if status == 200 else {}]


def test_a_busy_port_is_refused_if_it_was_asked_for_and_passed_over_if_not(tmp_path, capsys, monkeypatch):
    file = make_file(tmp_path, 1)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert main(["label", str(file.path), "--name", "x", "--port", str(port)]) == 2
        assert f"--port {port} is in use" in capsys.readouterr().err
        monkeypatch.setattr("kleash.labelling.server._USUAL_PORT", port)
        with open_server(Session(file, "x"), None) as server:
            assert server.socket.getsockname() == ("127.0.0.1", server.port)
            assert server.port not in (0, port)
