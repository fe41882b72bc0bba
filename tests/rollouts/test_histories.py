"""A later turn goes on from the KV cache of the earlier ones, and samples what reading them again would."""

import agents
import opened
import pretend_flash
import pytest
import tiny
import torch
from pretend_cuda import pretend_cuda
from torch.testing import assert_close

from kleash.data.records import Prompt
from kleash.devices.placement import Placement
from kleash.forward.backbone import PackedBackbone
from kleash.rollouts.environment import Environment
from kleash.rollouts.generator import RolloutGenerator
from kleash.settings.shared import Acting
from kleash.tokenization.prompts import encode_prompt

TEXTS = [*tiny.prompts()[:8], "a b", "a b c d e f " * 3]


def sample(model):
    environment = Environment(
        Acting(tools=[agents.add], environment=agents.Quiz, max_turns=4), model.tokenizer
    )
    prompts = [encode_prompt(environment.tasks.equip(Prompt(text)), model.tokenizer, 12) for text in TEXTS]
    return RolloutGenerator(model, environment=environment).sample(prompts, (0,))


def assert_drawn_from(model, rollout, tolerance=1e-4):
    """Against one forward pass over each whole episode."""
    examples = [one.example for one in rollout.trajectories]
    assert any(len(one.turns) > 2 for one in rollout.trajectories)
    expected = [one.cpu() for one in model.for_each(examples, model.logprobs)]
    assert_close(
        [torch.tensor(one.logprobs) for one in rollout.trajectories], expected, atol=tolerance, rtol=0
    )
    if rollout.hidden_states is not None:
        assert_close(rollout.hidden_states, model.for_each(examples, model.hidden), atol=tolerance, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "bloom"])
def test_every_turn_has_the_log_probabilities_of_the_whole_sequence(architecture):
    model = opened.language_model(agents.model(architecture=architecture), micro_batch_tokens=16)
    rollout = sample(model)
    assert rollout.hidden_states is not None
    assert_drawn_from(model, rollout)


def test_no_token_is_read_twice_while_there_is_room_to_keep_it(monkeypatch):
    model, read, run = opened.language_model(agents.model()), [], PackedBackbone.run
    monkeypatch.setattr(PackedBackbone, "run", lambda *given: read.append(given[1].numel()) or run(*given))
    monkeypatch.setattr(Placement, "cache_capacity", lambda *_: 200)  # So that rows are refilled.
    counts, episodes = [], []
    for room in (10_000, 40, 0):
        monkeypatch.setattr(Placement, "room_for_histories", lambda *_, room=room: room)
        read.clear()
        episodes.append([one.example for one in sample(model).trajectories])
        counts.append(sum(read))
    assert counts[0] <= sum(len(one.tokens) - 1 for one in episodes[0]) < counts[1] < counts[2]
    assert episodes[0] == episodes[1] == episodes[2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_gpu_histories_go_through_graphs_and_are_then_freed(dtype, monkeypatch):
    with pretend_cuda() as card, pretend_flash.using_varlen(monkeypatch):
        model = opened.language_model(agents.model(), device="cuda", dtype=dtype)
        held = card.held
        rollout = sample(model)
        assert_drawn_from(model, rollout, 1e-4 if dtype == "float32" else 0.1)
        del rollout
        assert card.held < held + 100
