"""Weights that take no memory until they are used, so that a large model can pass through a small process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kleash.devices.memory import release_file_pages


@dataclass
class _Source:
    """What the aliases of a lazy weight share, as ordinary tensors share a storage."""

    read: Callable[[], Tensor]


class LazyWeight(Tensor):
    """A tensor whose values are read afresh for each operation, and dropped after it.

    They may come from a mapped file, from the shards of other processes, from 4-bit codes, or from a base
    weight plus its adapter. A network of such weights can be adapted and run like any other.
    """

    source: _Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: _Source, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.source = source
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = as_lazy(self, self.dtype, self.device)
        return nn.Parameter(duplicate, self.requires_grad) if isinstance(self, nn.Parameter) else duplicate

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise TypeError("A lazy weight cannot change its shape, dtype or device in place.")
        self.source.read = _reader(values)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        first = args[0]
        if (
            func is torch.ops.aten.set_.source_Tensor and first is args[1]
        ):  # A parametrization begins or ends.
            return first
        # torch ties a view to its base, so one of an ordinary tensor must not be made in inference mode.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view), torch.no_grad():
            if func is torch.ops.aten.detach.default:
                return cls(first.source, first.shape, first.dtype, first.device)
            values, options = tree_map_only(
                cls, lambda weight: loaded(weight, copy=True), (args, kwargs or {})
            )
            result = func(*values, **options)
        if isinstance(first, cls) and func._schema.arguments[0].is_write:
            first.source.read = lambda: result
            return first
        return result


def deferred(read: Callable[[], Tensor], like: Tensor, device: torch.device | None = None) -> Tensor:
    """A lazy weight of the shape and dtype of `like`. `read` may give its values in any dtype, anywhere."""
    return LazyWeight(_Source(read), like.shape, like.dtype, device or like.device)


def as_lazy(weight: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`weight.to(device, dtype)`, put off until it is used."""
    return LazyWeight(_Source(_reader(weight)), weight.shape, dtype, device)


def _reader(weight: Tensor) -> Callable[[], Tensor]:
    return weight.source.read if isinstance(weight, LazyWeight) else weight.detach


@contextmanager
def reading(weight: Tensor) -> Iterator[Tensor]:
    """Its values as they are stored, with no copy. Those in a mapped file leave memory after the block."""
    values = _reader(weight)()
    yield values
    release_file_pages(values)


def loaded(weight: Tensor, copy: bool = False) -> Tensor:
    """The weight as an ordinary tensor.

    Without `copy` it may be a view of a mapped file, whose pages stay in memory once they have been read.
    """
    with reading(weight) as values:
        return values.to(weight.device, weight.dtype, copy=copy)


def replace_parameters(module: nn.Module, change: Callable[[nn.Parameter], Tensor]) -> None:
    """Give `module` new parameters, one at a time. Tied ones stay tied, and other copies keep the old."""
    changed: dict[Tensor, nn.Parameter] = {}
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in changed:
                new = change(weight)
                is_parameter = isinstance(new, nn.Parameter)
                changed[weight] = new if is_parameter else nn.Parameter(new, weight.requires_grad)  # type: ignore[assignment]
            setattr(layer, name, changed[weight])
