"""Run torch's operators without their arithmetic, so that a model of any size can be traced on a laptop.

On the meta device no result could be read, and the sampler needs its tokens and positions. So indices and
small tensors are computed for real. A large tensor gets its shape from the meta device, and is a window
on one stretch of zeros that is never written and takes no memory.
"""

import itertools
import mmap
import warnings
from typing import Any

import torch
from torch import Tensor

from tests.pretend_cuda import tensors_in

aten = torch.ops.aten

_LARGE_BYTES = 2**18
_MOST_COMPUTED_BYTES = 2**22
_ZEROS_BYTES = 2**36
_DRAWS = (aten.searchsorted, aten.argmax)


class Hollow:
    def __init__(self, token: int) -> None:
        """Every draw gives `token`."""
        self._token = token
        self._zeros = mmap.mmap(-1, _ZEROS_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ)
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        self._offsets = itertools.count(0, 64)  # Equal addresses would look like tied weights.
        self._layouts: dict[Any, Any] = {}

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        if op.is_view or op.overloadpacket is aten._unsafe_view or any(one.is_meta for one in inputs):
            return op(*args, **kwargs)
        is_skipped = any(map(_is_large, inputs)) or _is_always_skipped(op)
        if op._schema.is_mutable and is_skipped:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        if op._schema.is_mutable or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        if is_skipped and op.overloadpacket is aten.equal:
            return True
        layout = self._layout(op, args, kwargs)
        outputs = tensors_in([layout])
        if outputs and op.overloadpacket in _DRAWS:
            return torch.full(layout.shape, self._token)
        if outputs and (is_skipped or any(map(_is_large, outputs))):
            return self._filled(layout)
        output = op(*args, **kwargs)
        if any(one.nbytes > _MOST_COMPUTED_BYTES for one in tensors_in([output])):
            raise NotImplementedError(f"{op} has no shape on the meta device, and is too large to compute.")
        return output

    def _layout(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output on the meta device, or None if its shape depends on the data."""
        key = op, _described(args), _described(list(kwargs.items()))
        if key not in self._layouts:
            named = {name: "meta" if name == "device" else _on_meta(one) for name, one in kwargs.items()}
            try:
                self._layouts[key] = op(*_on_meta(args), **named)
            except (RuntimeError, NotImplementedError):
                self._layouts[key] = None
        return self._layouts[key]

    def _filled(self, layout: Any) -> Any:
        if not isinstance(layout, Tensor):
            return type(layout)(map(self._filled, layout)) if isinstance(layout, list | tuple) else layout
        if not _is_large(layout):
            # A test of floats, such as `isfinite`, passes.
            empty = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype)
            return empty.fill_(layout.dtype == torch.bool)
        count = layout.untyped_storage().nbytes() // layout.element_size()
        window = torch.frombuffer(self._zeros, dtype=layout.dtype, count=count, offset=next(self._offsets))
        return window.set_(window.untyped_storage(), 0, layout.shape, layout.stride())


def _is_always_skipped(op: Any) -> bool:
    """FlashAttention has no CPU kernel, and the norm of a gradient made of zeros and leftovers may be NaN."""
    return op.namespace == "torch_attn" or op.overloadpacket in (aten.linalg_vector_norm, aten._foreach_norm)


def _is_large(tensor: Tensor) -> bool:
    most = _LARGE_BYTES if tensor.is_floating_point() else _MOST_COMPUTED_BYTES
    return tensor.untyped_storage().nbytes() > most


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return list(map(_on_meta, value)) if isinstance(value, list | tuple) else value
