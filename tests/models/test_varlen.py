"""Variable-length attention gives what padded attention gives: on a stand-in kernel, and on the real one."""

import inspect
import random

import opened
import pretend_flash
import pytest
import tiny
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close

from kleash.devices.placement import Placement, TokenBudget
from kleash.forward import varlen
from kleash.forward.attention import AttentionLayer, PackedAttention
from kleash.forward.packing import pack

KERNELS = {"newest": pretend_flash.varlen_attn, "torch 2.11": pretend_flash.varlen_attn_of_torch_2_11}
NEEDS_FLASH = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and varlen._has_flash_attention(torch.device("cuda"))),
        reason="there is no GPU that runs FlashAttention",
    ),
]


@pytest.fixture(params=[*KERNELS, pytest.param("cuda", marks=NEEDS_FLASH)])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    with pretend_flash.using_varlen(monkeypatch, KERNELS[request.param]):
        yield "cpu"


@pytest.mark.parametrize("window", [None, 1, 7])
def test_outputs_and_gradients_with_shared_prefixes_repeats_and_windows(device, window):
    rng = random.Random(window)
    stems = [tuple(rng.choices(range(3), k=length)) for length in (1, 9, 150)]
    sequences = [rng.choice(stems) + tuple(rng.choices(range(3), k=rng.randrange(6))) for _ in range(12)]
    packed, layer = pack([*sequences, *stems, sequences[0]]), AttentionLayer(0.2, window, None)
    generator = torch.Generator().manual_seed(0)
    *states, weights = (torch.randn(1, n, len(packed.tokens), 64, generator=generator) for n in (6, 2, 2, 6))

    def run(where, dtype):
        placement = Placement(torch.device(where), dtype, TokenBudget(1))
        inputs = [one.bfloat16().to(where, torch.float32).requires_grad_() for one in states]
        assert layer.suits_varlen(*inputs[1:], placement) == (dtype == torch.bfloat16)
        output = PackedAttention(packed, placement).attend(layer, *inputs).float().cpu()
        (output * weights.transpose(1, 2)).sum().backward()
        return [output, *(one.grad.cpu() for one in inputs)]

    assert_close(run(device, torch.bfloat16), run("cpu", torch.float32), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "gemma2"])
def test_decoding_and_packed_passes_match_the_models_own_forward(device, architecture, monkeypatch, capsys):
    pair, calls, attend = tiny.language_model(architecture), set(), varlen.attend
    model = opened.language_model(pair, device=device, dtype="bfloat16")
    monkeypatch.setattr(Placement, "cache_capacity", lambda self, bytes_per_token: 100)
    monkeypatch.setattr(varlen, "attend", lambda *a: calls.add(a[3].keys_used is not None) or attend(*a))
    replies = opened.rollout(model, ["a b c d " * 3, "c d e f " * 5, "a b c"] * 3, 8).trajectories
    read = model.for_each([one.example for one in replies], model.logprobs)
    for one, again in zip(replies, read, strict=True):
        expected = opened.plain_logprobs(pair[0], one.example)
        assert_close([torch.tensor(one.logprobs), again.cpu()], [expected] * 2, atol=0.1, rtol=0)
    # The kernel has no soft cap.
    assert calls == (set() if architecture == "gemma2" else {False, varlen.reads_caches()})
    assert "warning" not in capsys.readouterr().err


def test_a_kernel_that_computes_something_else_is_noticed_and_left_alone(monkeypatch, capsys):
    def ignores_windows(*inputs, scale, window_size):
        return pretend_flash.varlen_attn_of_torch_2_11(*inputs, scale=scale, window_size=(-1, 0))

    with pretend_flash.using_varlen(monkeypatch, ignores_windows):
        assert opened.language_model(tiny.language_model("mistral"), dtype="bfloat16").forward_mode.packed
    assert capsys.readouterr().err.count("Variable-length attention fails here (a difference of") == 1


def test_the_stand_in_takes_the_arguments_that_torch_does():
    real = inspect.signature(varlen_attn).parameters
    stand_in = inspect.signature(KERNELS["newest" if "seqused_k" in real else "torch 2.11"]).parameters
    assert set(list(stand_in)[7:]) <= set(list(real)[7:])
    assert list(real)[3:7] == ["cu_seq_q", "cu_seq_k", "max_q", "max_k"]
