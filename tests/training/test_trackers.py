import pytest
from outputs import column

from kleash import InputError


def test_tensorboard_gets_each_step(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = train(trackers="tensorboard")
    logged = events.EventAccumulator(str(result.out / "tensorboard")).Reload().Scalars("reward")
    assert [event.step for event in logged] == [1, 2, 3]
    assert [event.value for event in logged] == pytest.approx(column(result, "reward"))


def test_wandb_gets_each_step_and_a_callers_run_is_left_alone(train, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    try:
        callers = wandb.init(dir=tmp_path)
        result = train(trackers=["wandb"])
        assert wandb.run is callers
        assert "entropy" not in callers.summary
    finally:
        wandb.teardown()
    (log,) = (result.out / "wandb").glob("offline-run-*/*.wandb")
    assert all(repr(entropy).encode() in log.read_bytes() for entropy in column(result, "entropy"))


def test_a_tracker_that_is_not_installed_is_refused_at_once(train, monkeypatch):
    monkeypatch.setattr("kleash.settings.shared.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install wandb"):
        train(trackers="wandb")
