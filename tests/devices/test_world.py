import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kleash import KleashError
from kleash.devices import heartbeat
from kleash.world import World


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 5))
def test_shares_are_even_in_order_and_cut_between_groups(count, size, group):
    shares = [World.local_slice(SimpleNamespace(rank=rank, size=size), count, group) for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(count))
    assert all(share.start % group == 0 for share in shares if share)
    groups = [-(-len(share) // group) for share in shares]
    assert max(groups) - min(groups) <= 1


@pytest.mark.parametrize(
    "other", [KleashError("Process 1 failed with a bug"), None], ids=["failed", "vanished"]
)
def test_a_process_that_is_stuck_waiting_is_ended_with_the_cause(other, monkeypatch, capsys):
    def beat(statuses, own, group):
        if other is None:
            raise RuntimeError("Connection closed by peer")
        statuses[:] = [own, other]

    codes, has_exited = [], threading.Event()
    monkeypatch.setattr(heartbeat.dist, "all_gather_object", beat)
    monkeypatch.setattr(heartbeat, "_SECONDS_OF_GRACE", 0)
    monkeypatch.setattr(heartbeat.os, "_exit", lambda code: (codes.append(code), has_exited.set()))
    heartbeat.Heartbeat(SimpleNamespace(size=lambda: 2), 60)
    assert has_exited.wait(60)
    assert codes == [1]
    assert str(other or "Another process died") in capsys.readouterr().err
