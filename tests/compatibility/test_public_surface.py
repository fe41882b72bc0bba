"""What has been released is kept for good. `surface.txt` lists it."""

from pathlib import Path

import pytest
from compatibility.surface import PINNED, add_to, attributes, lacking, read, surface
from compatibility.tour import take_tour


def is_plain(value, results):
    if type(value) in (list, tuple):
        return all(is_plain(item, results) for item in value)
    if type(value) is dict:
        return is_plain(list(value.items()), results)
    return type(value) in (str, int, float, bool, type(None), *results) or isinstance(value, Path)


def test_the_surface_is_as_it_was_released(tmp_path):
    tour = take_tour(tmp_path)
    now, pinned = surface(tour), read(PINNED)
    if gone := lacking(pinned, now):
        pytest.fail(
            "These were released, and have been removed or changed. Users' scripts, recipes and files rely "
            "on them, so put them back, and add anything new beside them:\n" + "\n".join(gone),
            pytrace=False,
        )
    if new := lacking(now, pinned):
        pytest.fail(
            "These are new, and once released can never be taken back. If users need them, document them "
            "and run `make surface`:\n" + "\n".join(new),
            pytrace=False,
        )
    results = {type(result) for result in tour.results.values()}
    leaks = [
        f"{command}().{name}"
        for command, result in tour.results.items()
        for name in attributes(type(result))
        if not is_plain(getattr(result, name), results)
    ]
    assert not leaks, "A private class would become public through these."


def test_the_list_is_only_ever_added_to(tmp_path):
    path = tmp_path / "surface.txt"
    path.write_text("#\n\n## f()\nsteps = 40\nold\n\n## gone()\nx\n", encoding="utf-8")
    now = {"f()": ["new", "steps = 50"], "g()": ["y"]}
    add_to(path, now)
    assert lacking(now, read(path)) == []
    assert lacking(read(path), now) == ["f(): steps = 40", "f(): old", "gone(): x"]
