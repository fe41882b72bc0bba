"""Refilled rows, CUDA graphs and compiled blocks change how fast replies come, and not what they are."""

from functools import partial

import opened
import pretend_flash
import pytest
import tiny
import torch
from pretend_cuda import pretend_cuda
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kleash.devices import placement
from kleash.devices.placement import Placement, TokenBudget
from kleash.forward import compiling, graphs
from kleash.forward.backbone import PackedBackbone
from kleash.rollouts import local_sampler, token_stats
from kleash.rollouts.drawing import draw_tokens
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.local_sampler import LocalSampler

TEXTS = [text for text in ["a b", "c d e f " * 3, *tiny.prompts(3)[:4]] for _ in range(2)]


def with_lora(architecture="llama", **running):
    start = opened.language_model(tiny.language_model(architecture, pad_token_id=6), 0.7, **running)
    model = start.with_network(start.trainable_copy(2, 0).network)
    shake(model, 0)
    return model


@torch.no_grad()
def shake(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.network.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight.device)


def sample(model, texts=TEXTS, max_new_tokens=10, sync_every=None):
    sampler = LocalSampler(model)
    sampler._sync_every = sync_every or sampler._sync_every
    prompts = opened.prompts(model, texts, max_new_tokens)
    return RolloutGenerator(model, sampler=sampler).sample(prompts, (0,)).trajectories


def assert_same_replies(found, expected):
    assert [one.tokens for one in found] == [one.tokens for one in expected]
    assert_close([one.logprobs for one in found], [one.logprobs for one in expected], atol=1e-4, rtol=0)


def assert_drawn_from(model, replies, tolerance):
    expected = model.for_each([one.example for one in replies], model.logprobs)
    found = [torch.tensor(one.logprobs) for one in replies]
    assert_close(found, [one.cpu() for one in expected], atol=tolerance, rtol=0)


def limit_cache(monkeypatch, tokens):
    monkeypatch.setattr(Placement, "cache_capacity", lambda self, bytes_per_token: tokens)


def inputs_of(model):
    """The [rows, tokens] of each forward pass from now on."""
    fed = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].shape))
    return fed


@pytest.mark.parametrize(("architecture", "sync_every"), [("gpt2", 4), ("gemma2", 1)])
def test_a_cache_of_any_size_gives_the_same_replies(architecture, sync_every, monkeypatch):
    model = with_lora(architecture)
    expected = sample(model)
    for tokens in (1, 45, 70):
        limit_cache(monkeypatch, tokens)
        assert_same_replies(sample(model, sync_every=sync_every), expected)


def test_freed_rows_are_refilled_and_a_shared_prompt_is_read_once(monkeypatch):
    model = opened.language_model(tiny.language_model())
    limit_cache(monkeypatch, 8 * 43)
    fed = inputs_of(model)
    lengths = [len(one.tokens) for one in sample(model, [t for t in tiny.prompts(3)[:30] for _ in "ab"], 40)]
    steps = [rows for rows, tokens in fed if tokens == 1]
    assert max(steps) == 8
    assert sum(steps) == sum(lengths) - len(lengths)
    assert sum(tokens for _, tokens in fed if tokens > 1) <= 30 * 3
    # Batches of 8 with no refill would each take as many steps as their longest reply.
    assert len(steps) < 0.7 * sum(max(lengths[start : start + 8]) - 1 for start in range(0, 60, 8))


def test_one_long_prompt_does_not_take_the_rows_of_the_short_ones(monkeypatch):
    model = opened.language_model(tiny.language_model())
    limit_cache(monkeypatch, 120)
    fed = inputs_of(model)
    sample(model, ["a b " * 50, *tiny.prompts()], 4)
    assert max(rows for rows, _ in fed) > 10


def test_the_cache_follows_free_memory_and_not_the_micro_batch(monkeypatch):
    model = opened.language_model(tiny.language_model())
    assert model.forward_mode.cache_bytes == 2 * 2 * 2 * 8 * 4  # Layers, K and V, heads, head_dim, float32.
    monkeypatch.setattr(placement, "free_memory", lambda device: 10**9)
    for tokens in (1, 4096):
        on_gpu, on_cpu = (
            Placement(torch.device(name), torch.float32, TokenBudget(tokens)) for name in ("cuda", "cpu")
        )
        assert (on_gpu.cache_capacity(1000), on_gpu.cache_capacity(10**6)) == (700_000, 700)
        assert (on_cpu.cache_capacity(1000), on_cpu.cache_capacity(10**6)) == (16_384, 700)
        assert Placement(on_cpu.device, torch.bfloat16, on_cpu.budget).cache_capacity(2**20) == 512


def test_a_cache_that_does_not_fit_is_halved_once_for_all_later_rollouts(monkeypatch):
    model = with_lora()
    expected, decode, asked = sample(model, ["a b"] * 12), PackedBackbone.decode, []

    def limited(backbone, rows, columns):
        asked.append(rows)
        if rows > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return decode(backbone, rows, columns)

    monkeypatch.setattr(PackedBackbone, "decode", limited)
    rollouts = RolloutGenerator(model)
    for _ in range(2):
        found = rollouts.sample(opened.prompts(model, ["a b"] * 12, 10), (0,))
        assert_same_replies(found.trajectories, expected)
    assert asked == [12, 6, 3, 3]


def test_hidden_states_are_kept_only_in_float32_and_within_a_bound(monkeypatch):
    model = with_lora()
    kept = opened.rollout(model, TEXTS, 10)
    assert [len(states) for states in kept.hidden_states] == [len(one.tokens) for one in kept.trajectories]
    assert opened.rollout(with_lora(dtype="bfloat16"), TEXTS, 10).hidden_states is None
    monkeypatch.setattr(local_sampler, "KEPT_HIDDEN_BYTES", len(TEXTS) * 10 * 32 * 4 - 1)
    assert opened.rollout(model, TEXTS, 10).hidden_states is None


def test_statistics_are_computed_one_micro_batch_at_a_time(monkeypatch):
    policy, reference = with_lora(), opened.language_model(tiny.language_model(), 0.7)
    rollout = opened.rollout(policy, tiny.prompts(), 10)
    expected, compare, sizes = (
        token_stats.compute_token_stats(rollout, policy, reference),
        token_stats._compare,
        [],
    )
    monkeypatch.setattr(
        token_stats, "_compare", lambda *given: sizes.append(len(given[2])) or compare(*given)
    )
    policy.placement.budget.tokens = 24
    assert_close(vars(token_stats.compute_token_stats(rollout, policy, reference)), vars(expected))
    assert max(sizes) <= 24 < sum(sizes) / 4


@pytest.fixture
def captured(monkeypatch):
    """The rows and columns of each graph that is captured."""
    shapes, capture = [], graphs.GraphedStep._capture
    monkeypatch.setattr(
        graphs.GraphedStep,
        "_capture",
        lambda *given: shapes.append((given[1], given[2].stop)) or capture(*given),
    )
    return shapes


def on_the_card(architecture="llama", dtype="float32"):
    return with_lora(architecture, device="cuda", dtype=dtype)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_graphs_of_a_few_shapes_give_the_cpus_replies_as_rows_are_refilled(
    architecture, captured, monkeypatch, capsys
):
    expected = sample(with_lora(architecture), TEXTS * 2)
    limit_cache(monkeypatch, 6 * 22)
    for name, value in {"_FEWEST_ROWS": 4, "_LENGTHS": 3, "_LENGTH_MULTIPLE": 4}.items():
        monkeypatch.setattr(graphs, name, value)
    with pretend_cuda() as card:
        found = sample(on_the_card(architecture), TEXTS * 2, sync_every=3)
    assert_same_replies(found, expected)
    assert 2 < len(captured) == len(set(captured))
    assert set(captured) <= {(rows, columns) for rows in (4, 6) for columns in (8, 16, 22)}
    assert not card.math_attention
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("rank", [0, 2])
def test_graphs_sample_from_the_parameters_as_they_are_now_and_leave_no_memory_held(rank, captured, capsys):
    pair = tiny.language_model(tie_word_embeddings=True)
    with pretend_cuda() as card:
        start = opened.language_model(pair, device="cuda", dtype="bfloat16")
        model = start.with_network(start.trainable_copy(rank, 0, tokens=[1, 4]).network)
        rollouts, parameters = RolloutGenerator(model), list(map(id, model.network.parameters()))
        for seed in range(2):
            shake(model, seed)
            held = card.held
            replies = rollouts.sample(opened.prompts(model, TEXTS, 6), (0,)).trajectories
            assert card.held < held + 100  # The ids of the trained tokens stay.
            assert_drawn_from(model, replies, 0.05)
    assert list(map(id, model.network.parameters())) == parameters
    assert len(captured) == 2
    assert "warning" not in capsys.readouterr().err


def test_with_variable_length_attention_one_graph_serves_every_length(captured, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "_LENGTH_MULTIPLE", 1)
    limit_cache(monkeypatch, 6 * 22)
    with pretend_cuda(), pretend_flash.using_varlen(monkeypatch):
        model = on_the_card("gemma3_text", "bfloat16")
        assert_drawn_from(model, sample(model, sync_every=3), 0.1)
    assert captured == [(6, 22)]
    assert "warning" not in capsys.readouterr().err


def fail_to_capture(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("a stale graph", "run as a CUDA graph (relative difference"),
        ("a failed capture", "run as a CUDA graph (RuntimeError: operation not permitted"),
        ("a wait", "run as a CUDA graph (RuntimeError: called a synchronizing"),
        ("no compiler", "be compiled (RuntimeError: the pretend device has no compiler"),
    ],
)
def test_decoding_goes_on_without_what_fails_and_says_so_once(cause, message, monkeypatch, capsys):
    expected = sample(with_lora(), max_new_tokens=5)
    if cause == "a stale graph":
        monkeypatch.setattr(graphs.Recorder, "capture", lambda _, run: graphs.Graph(lambda: None, run()))
    elif cause == "a failed capture":
        monkeypatch.setattr(graphs.Recorder, "capture", fail_to_capture)
    else:
        monkeypatch.setattr(local_sampler, "_TOKENS_WORTH_COMPILING", 1)
    with pretend_cuda() as card:
        model = on_the_card()
        if cause == "a wait":
            model.network.model.norm.register_forward_hook(lambda _, __, out: out + 0 * out.sum().item())
        found = [sample(model, max_new_tokens=5) for _ in range(2)]
    for replies in found:
        assert_same_replies(replies, expected)
    said = capsys.readouterr().err
    assert said.count("warning") == said.count(f"Decoding cannot {message}") == 1
    assert (card.launches < card.kernels) == (cause == "no compiler")


OTHER_FAMILIES = ["qwen2", "qwen3", "gpt2", "gemma2", "gemma3_text"]
each_family = pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(name, marks=pytest.mark.long) for name in OTHER_FAMILIES)]
)


def started(model, rows):
    """A decoding step on `rows` prompts of three tokens, and a function that makes inputs for it."""
    decoding = model.backbone.decode(rows, 16)
    draw = partial(draw_tokens, model, model.temperature)
    draw(decoding.add([(1 + row, 2, 3) for row in range(rows)]), torch.zeros(rows))

    def inputs(position, count=rows):
        tokens = (torch.arange(count) + position) % 7
        return tokens, torch.full((count,), position), torch.linspace(0.1, 0.9, count), range(16)

    return partial(graphs.plain_step, decoding, draw), inputs


class Shapes(TorchDispatchMode):
    """Each operator that runs, with the shapes of its outputs."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **kwargs or {})
        self.shapes.append((op, [tensor.shape for tensor in tree_leaves(output)]))
        return output


@pytest.fixture
def compilations():
    """A compiler that traces as Inductor does, but generates no code, and the graphs that it was given."""
    given = []

    def compiler(graph, examples):
        given.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    yield compiler, given
    torch.compiler.reset()


@each_family
@torch.no_grad()
def test_the_step_has_fixed_shapes_and_compiles_whole(architecture, compilations):
    (compiler, given), model = compilations, with_lora(architecture, dtype="bfloat16")
    with model.sampling(), graphs.cast_once(model.network, model.placement):
        step, inputs = started(model, 3)
        compiled, shapes = torch.compile(step, backend=compiler, fullgraph=True, dynamic=False), []
        for position in range(3, 10):
            arguments = inputs(position)
            found = compiled(*arguments)
            with Shapes() as traced:
                expected = step(*arguments)
            shapes.append(traced.shapes)
            assert_close(found, expected)
    assert len(given) == 1
    assert shapes[1:] == shapes[:-1]


@each_family
@pytest.mark.parametrize("quantize", [None, pytest.param("4bit", marks=pytest.mark.long)])
@torch.no_grad()
def test_one_compiled_block_serves_every_layer_batch_size_and_rollout(
    architecture, quantize, compilations, monkeypatch
):
    (compiler, given), model = compilations, with_lora(architecture, dtype="bfloat16", quantize=quantize)
    monkeypatch.setattr(compiling, "_COMPILER", compiler)
    for rows in (5, 6):
        shake(model, rows)
        with model.sampling(), graphs.cast_once(model.network, model.placement):
            step, inputs = started(model, rows)
            for position, count in ((3, rows), (4, rows), (5, 3)):
                with compiling.compiled_blocks(model.network):
                    found = step(*inputs(position, count))
                assert_close(found[0], step(*inputs(position, count))[0], atol=1e-4, rtol=1e-4)
    assert len(given) == len(set(getattr(model.network.config, "layer_types", None) or ["one kind"]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize(
    ("architecture", "dtype", "compiled"),
    [
        *((name, dtype, False) for name in ("llama", "gpt2", "gemma2") for dtype in ("float32", "bfloat16")),
        ("mistral", "bfloat16", False),
        ("qwen2", "bfloat16", True),
    ],
)
def test_real_graphs_draw_from_the_policy_as_it_changes(architecture, dtype, compiled, monkeypatch, capsys):
    model = with_lora(architecture, device="cuda", dtype=dtype)
    limit_cache(monkeypatch, 40 * 42)
    monkeypatch.setattr(local_sampler, "_TOKENS_WORTH_COMPILING", 1 if compiled else 10**9)
    for seed in range(2):
        shake(model, seed)
        assert_drawn_from(model, sample(model, TEXTS * 8, 30), 1e-4 if dtype == "float32" else 0.15)
    assert graphs._SUPPORT[model.network].verified == {compiled}
    assert "warning" not in capsys.readouterr().err
