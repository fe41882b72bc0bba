"""The lean layers give the values and gradients of the layers that they stand in for."""

import copy

import peft
import pytest
import tiny
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from kleash.devices import matmul
from kleash.devices.kernels import use_fast_layers


@pytest.fixture(params=["mkl", "onednn"])
def library(request, monkeypatch):
    """Each library is used for every product, whatever the processor and however small the model."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no oneDNN")
    monkeypatch.setattr(matmul, "USE_ONEDNN", request.param == "onednn")
    monkeypatch.setattr(matmul, "MIN_ONEDNN_ELEMENTS", 1)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_SIDE", 1)
    return request.param


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_a_product_and_its_gradients_for_strided_operands(library, trained):
    left, right = torch.randn(9, 40)[1:, :33], torch.randn(50, 21)[:33, 2:].t()
    operands = [one.requires_grad_(flag) for one, flag in zip((left, right), trained, strict=True)]
    wanted, upstream = [one for one in operands if one.requires_grad], torch.randn(19).expand(8, 19)
    with torch.profiler.profile() as profile:
        found = matmul.product(left, right)
    assert any("mkldnn" in event.name for event in profile.events()) == (library == "onednn")
    assert_close(found, left @ right.t())
    assert_close(*(torch.autograd.grad(one, wanted, upstream) for one in (found, left @ right.t())))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_values_and_gradients(architecture, rank, library):
    plain, _ = tiny.language_model(architecture, attention_bias=True)
    if rank:
        plain = peft.get_peft_model(plain, peft.LoraConfig(r=rank, lora_alpha=5, target_modules="all-linear"))
    for weight in plain.eval().parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    lean = copy.deepcopy(plain)
    use_fast_layers(lean)
    tokens = torch.randint(7, (3, 9))
    with torch.no_grad():
        assert_close(lean(tokens).logits, plain(tokens).logits, atol=2e-5, rtol=1e-4)
    for network in (plain, lean):
        network(tokens, labels=tokens).loss.backward()
    assert_close(*([weight.grad for weight in n.parameters()] for n in (lean, plain)), atol=1e-5, rtol=1e-3)


def test_only_a_norm_that_computes_the_usual_thing_is_replaced():
    usual = tiny.language_model()[0].model.norm

    class ShiftedRMSNorm(type(usual)):
        def forward(self, states):
            return super().forward(states) + 1

    kinds = type(usual), ShiftedRMSNorm
    norms = torch.nn.ModuleList(kind(32) for kind in kinds)
    use_fast_layers(norms)
    assert [type(norm) in kinds for norm in norms] == [False, True]


def test_only_a_gated_mlp_that_computes_the_usual_thing_is_replaced():
    usual = tiny.language_model()[0].model.layers[0].mlp

    class ClampedMLP(type(usual)):
        def forward(self, states):
            return self.down_proj(self.act_fn(self.gate_proj(states).clamp(max=7)) * self.up_proj(states))

    kinds = type(usual), ClampedMLP
    layers = torch.nn.ModuleList(kind(usual.config) for kind in kinds)
    use_fast_layers(layers)
    assert [type(layer) in kinds for layer in layers] == [False, True]


def test_a_gated_mlp_under_lora_keeps_two_wide_tensors_instead_of_four():
    network, _ = tiny.language_model(intermediate_size=77)
    peft.get_peft_model(network, peft.LoraConfig(r=3, target_modules="all-linear"))

    def wide_tensors_alive():
        made = []

        def record(_, inputs, output):
            made.extend(StorageWeakRef(t.untyped_storage()) for t in (*inputs, output) if t.shape[-1] == 77)

        with torch.nn.modules.module.register_module_forward_hook(record):
            output = network.model.layers[0].mlp(torch.randn(5, 32, requires_grad=True))
        assert output.requires_grad
        return len({storage for storage in made if not storage.expired()})

    assert wide_tensors_alive() == 4
    use_fast_layers(network)
    assert wide_tensors_alive() == 2
