"""Decode under CUDA graphs, which launch the thousands of small kernels of a step with one call.

A graph replays fixed shapes at fixed addresses. So the rows are padded to one of a few sizes, and a graph
lives only as long as its KV cache, for one rollout: it never sees the parameters change, and the update gets
all its memory back. Capturing takes about as long as two steps. Compiling takes far longer, and is reused.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from kleash.devices.placement import LINEAR_LAYERS, Placement
from kleash.errors import brief
from kleash.forward.backbone import CachedDecoding, Decoding
from kleash.forward.compiling import compiled_blocks
from kleash.forward.self_check import find_mismatch
from kleash.terminal import warn

Draw = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From hidden states and a uniform number for each row, to tokens and their log-probabilities."""
Outputs = tuple[Tensor, Tensor, Tensor]
"""A step's hidden states, and the tokens and log-probabilities that were drawn from them."""

# With fewer rows a step is no faster: its time goes into reading the parameters.
_FEWEST_ROWS = 32
# Attention with a mask reads the cache in this many steps of length, which are multiples of this size.
_LENGTHS, _LENGTH_MULTIPLE = 8, 128


@dataclass
class _Support:
    """What has been learned about a network, so that each check is made, and each warning given, once."""

    captures: bool = True
    compiles: bool = True
    verified: frozenset[bool] = frozenset()
    """The values of `compiled` for which a graph has matched the plain step."""


_SUPPORT: WeakKeyDictionary[nn.Module, _Support] = WeakKeyDictionary()


def plain_step(
    decoding: Decoding, draw: Draw, tokens: Tensor, positions: Tensor, uniform: Tensor, span: range
) -> Outputs:
    """Feed each row a token, and draw its next one."""
    hidden = decoding.step(tokens, positions, span)
    return hidden, *draw(hidden, uniform)


def can_capture(network: nn.Module, placement: Placement) -> bool:
    """FSDP's hooks use streams of their own, even while the parameters are gathered."""
    is_possible = placement.device.type == "cuda" and not isinstance(network, FSDPModule)
    return is_possible and _SUPPORT.setdefault(network, _Support()).captures


@contextmanager
def cast_once(network: Any, placement: Placement) -> Iterator[None]:
    """Hold bf16 copies of the trained matrices and the output layer, which a step would otherwise recast.

    Autocast's own cache leaves out frozen parameters, and compiled code does not use it.
    """
    output_layer = network.get_output_embeddings()
    originals: dict[Any, Any] = {
        module: module.weight
        for module in network.modules()
        if isinstance(module, LINEAR_LAYERS) and (module.weight.requires_grad or module is output_layer)
    }
    try:
        for module, weight in originals.items():
            if weight.dtype == torch.float32 != placement.dtype:
                module.weight = nn.Parameter(weight.to(placement.dtype), requires_grad=False)
        yield
    finally:
        for module, weight in originals.items():
            module.weight = weight


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], None]
    outputs: Outputs
    """Each replay overwrites these, and so may a replay of another graph."""


class Recorder:
    """Captures CUDA graphs that share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    @contextmanager
    def forbidding_waits(self) -> Iterator[None]:
        """Raise if the host waits for the device. A capture would fail there too, but far less cleanly."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def capture(self, run: Callable[[], Outputs]) -> Graph:
        stream, graph = _capture_stream(self._device), torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._device)
        try:
            # This also restores the stream after a failed capture, which `torch.cuda.graph` does not.
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                run()  # Compiling, and making cuBLAS's workspace, must come before the capture.
                # Other threads, such as NCCL's watchdog, may go on using CUDA.
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    outputs = run()
        finally:
            torch.cuda.synchronize(self._device)
        return Graph(graph.replay, outputs)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphedStep:
    """A decoding step and its draw, replayed from a graph. It falls back to running them, and says so."""

    def __init__(self, network: nn.Module, decoding: CachedDecoding, draw: Draw, compiled: bool) -> None:
        self._network, self._cache, self._draw = network, decoding.cache, draw
        self._run = functools.partial(plain_step, decoding, draw)
        self._support = _SUPPORT.setdefault(network, _Support())
        self._compiled = compiled and self._support.compiles
        self._placement = decoding.cache.placement
        self._recorder = Recorder(self._placement.device)
        self._graphs: dict[tuple[int, range], Graph] = {}
        self._inputs = [
            torch.zeros(decoding.cache.rows, dtype=dtype, device=self._placement.device)
            for dtype in (torch.long, torch.long, torch.float32)
        ]
        self._live = 0

    def __call__(self, tokens: Tensor, positions: Tensor, uniform: Tensor, span: range) -> Outputs:
        live = len(tokens)
        if not self._support.captures:
            return self._run(tokens, positions, uniform, span)
        shape = self._shape(live, span)
        if shape not in self._graphs and not self._capture(*shape, tokens, positions, uniform):
            return self(tokens, positions, uniform, span)
        self._load(tokens, positions, uniform)
        graph = self._graphs[shape]
        graph.replay()
        hidden, drawn, logprobs = (output[:live].clone() for output in graph.outputs)
        return hidden, drawn, logprobs

    def close(self) -> None:
        self._graphs.clear()

    def _shape(self, live: int, span: range) -> tuple[int, range]:
        cache = self._cache
        rows = min(max(1 << (live - 1).bit_length(), _FEWEST_ROWS), cache.rows)
        if all(cache.is_varlen):
            return rows, range(cache.columns)
        step = _round_up(cache.columns, _LENGTHS * _LENGTH_MULTIPLE) // _LENGTHS
        return rows, range(min(_round_up(span.stop, step), cache.columns))

    def _load(self, *inputs: Tensor) -> None:
        """The rows that pad a graph are free rows of the cache, and decode token 0 at position 0."""
        live = len(inputs[0])
        for static, given in zip(self._inputs, inputs, strict=True):
            static[:live] = given
            if live < self._live:
                static[live:].zero_()
        self._live = live

    def _capture(self, rows: int, span: range, *inputs: Tensor) -> bool:
        tokens, positions, uniform = (static[:rows] for static in self._inputs)
        run = functools.partial(self._run, tokens, positions, uniform, span)
        is_new = self._compiled not in self._support.verified
        self._load(*inputs)
        blames_compiler = False
        try:
            if is_new:
                with self._recorder.forbidding_waits():
                    run()
                # Captured on other tokens than it is checked on, to show that it reads its inputs.
                tokens.copy_(tokens == 0)
            blames_compiler = self._compiled
            with compiled_blocks(self._network) if self._compiled else nullcontext():
                graph = self._recorder.capture(run)
            self._load(*inputs)
            problem = self._mismatch(graph, run, uniform) if is_new else None
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # A model, a compiler or a driver can fail in any way.
            problem = brief(failure)
        if problem is None:
            self._graphs[rows, span] = graph
            self._support.verified |= {self._compiled}
        else:
            self._fall_back(problem, blames_compiler)
        return problem is None

    def _mismatch(self, graph: Graph, run: Callable[[], Outputs], uniform: Tensor) -> str | None:
        graph.replay()
        hidden, tokens, _ = graph.outputs
        # Rounding can change a draw, so draws are compared from the same hidden states, and most must agree.
        if (self._draw(hidden, uniform)[0] == tokens)[: self._live].float().mean() < 0.5:
            return "it draws other tokens"
        return find_mismatch(run()[0][: self._live].float(), lambda: hidden[: self._live], self._placement)

    def _fall_back(self, problem: str, blames_compiler: bool) -> None:
        if blames_compiler:
            self._compiled = self._support.compiles = False
            what = "be compiled"
        else:
            self._support.captures = False
            what = "run as a CUDA graph"
        warn(
            f"Decoding cannot {what} ({problem}). Sampling without that: the results are right, but slower.",
            from_any_process=True,
        )
        self.close()
        self._recorder = Recorder(self._placement.device)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
