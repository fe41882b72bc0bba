"""What must hold on every device. The CPU runs it too, so that the tests themselves are known to work."""

import opened
import pytest
import scenarios
import tiny
import torch
from launching import assert_same_work, run_on_two_processes
from outputs import column
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.local_sampler import LocalSampler

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(GPU is None, reason="there is no CUDA or MPS device")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=NEEDS_A_GPU, id="gpu")])


@on_each_device
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "lfm2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_sampler_and_update_agree_with_the_models_own_forward(device, architecture, dtype, tolerance):
    pair = tiny.language_model(architecture)
    model = opened.language_model(pair, 0.7, device=device, dtype=dtype)
    assert model.forward_mode.packed == (architecture != "lfm2")
    samples = opened.rollout(model, ["a b", "c d e f " * 5, "a b c"] * 2, 12).trajectories
    read = model.for_each([sample.example for sample in samples], model.logprobs)
    for sample, again in zip(samples, read, strict=True):
        expected = opened.plain_logprobs(pair[0], sample.example, 0.7)
        assert_close([torch.tensor(sample.logprobs), again.cpu()], [expected] * 2, atol=tolerance, rtol=0)


@pytest.mark.long
@on_each_device
def test_half_precision_starts_on_the_reference_and_reaches_the_optimum(device, tmp_path, no_report):
    result = scenarios.optimum(tmp_path / "run", device=device, dtype="bfloat16")
    assert column(result, "kl")[0] < 1e-6
    assert max(column(result, "sampler_gap")) < 0.1
    assert scenarios.distances(result.model, 1.0)[1] < 0.02


class CountedReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__bool__", "__int__", "cpu", "nonzero")
        return function(*args, **kwargs or {})


@on_each_device
def test_tokens_can_be_read_back_a_sync_every_at_a_time_with_the_same_replies(device):
    model = opened.language_model(tiny.language_model(), device=device, dtype="float32")
    prompts = [*opened.prompts(model, tiny.prompts(), 30), *opened.prompts(model, ["a b"] * 9, 11)]
    replies, reads = {}, {}
    for stretch in (1, 8):
        sampler = LocalSampler(model, ["c d"])
        sampler._sync_every = stretch
        with CountedReads() as counted:
            samples = RolloutGenerator(model, ["c d"], sampler).sample(prompts, (0,)).trajectories
        replies[stretch], reads[stretch] = (
            [(s.tokens, s.reply.text, s.turns[0][1].finish_reason) for s in samples],
            counted.count,
        )
    assert replies[8] == replies[1]
    assert len({ending for *_, ending in replies[8]}) == 3
    assert reads[8] <= 6 < reads[1]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are fewer than two CUDA devices")
def test_two_gpus_do_what_one_does(tmp_path):
    names = ["ppo", "lora_with_models_for_critic_and_reward", "sft", "reward", "dpo", "generate"]
    run_on_two_processes(tmp_path, [f"{name}:{parallel}" for name in names for parallel in ("ddp", "fsdp")])
    for name in names:
        scenarios.run(name, tmp_path / name)
        for parallel in ("ddp", "fsdp"):
            assert_same_work(tmp_path / f"{name}-{parallel}", tmp_path / name)
