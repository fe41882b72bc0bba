"""A pretend CUDA device on a CPU build of torch. A flag on each storage says that it is on the device.

    with pretend_cuda() as card:
        kleash.ppo(..., device="cuda")

It raises where CUDA would: on mixed devices, on `.numpy()`, and on a wait inside a graph. It counts launches,
waits and bytes. It knows nothing of real kernels, streams or NCCL, nor of devices in a backward pass.
"""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
_ANSWERS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}
_NO_KERNEL = {
    *(aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided),
    *(aten._unsafe_view, aten._local_scalar_dense),
}
# These make tensors of their own in C++, where the flag cannot be set.
_OPAQUE = ("backward", "pad_sequence", "rms_norm", "scaled_dot_product_attention")


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [one for part in value for one in tensors_in(part)] if isinstance(value, list | tuple) else []


def _is_there(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "is_on_card")


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _place():
    """The line of kleash that is running."""
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("kleash."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "outside kleash"


class Card:
    def __init__(self, capacity, execute):
        self.capacity, self.execute = capacity, execute
        self.launches = 0
        """What the host starts: a kernel, or a whole graph."""
        self.kernels = 0
        """What the device runs, inside graphs too. Each of torch's operators counts as one."""
        self.waits = Counter()
        """Reads and blocking copies, by the line that made them."""
        self.math_attention = 0
        """Calls of attention that no fused kernel takes."""
        self.held = self.peak = 0
        self.capturing = None
        self.sync_debug_mode = 0
        self.is_lenient = False

    def put(self, tensor):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
        if not hasattr(storage, "is_on_card"):
            storage.is_on_card = True
            size = 0 if tensor._python_dispatch else storage.nbytes()  # A lazy weight has no memory.
            self._hold(size)
            weakref.finalize(storage, self._hold, -size)
        return tensor

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def wait(self):
        if self.capturing or self.sync_debug_mode:
            raise RuntimeError(f"called a synchronizing CUDA operation at {_place()}")
        self.waits[_place()] += 1

    def launch(self, kernels=1):
        if self.capturing:
            self.capturing.kernels += kernels
        else:
            self.launches += 1
            self.kernels += kernels

    @contextmanager
    def lenient(self):
        before, self.is_lenient = self.is_lenient, True
        try:
            yield
        finally:
            self.is_lenient = before

    @contextmanager
    def capture(self, graph, *_, **__):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None


class _Graph:
    """Replays operators as a CUDA graph does: on the same memory, and running no Python of the model's."""

    def __init__(self, card):
        self._card, self.calls, self.kernels = card, [], 0

    def replay(self):
        self._card.launch(self.kernels)
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            for op, args, kwargs, output in self.calls:
                for old, new in zip(tensors_in(output), tensors_in(op(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class _Functions(TorchFunctionMode):
    """What Python sees: `.device`, moves between devices, and `device=` arguments."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        card, name, kwargs = self._card, getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return _ANSWERS[field] if field in _ANSWERS and _is_there(args[0]) else function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if _is_cuda(kwargs.get("device")) and name != "_parse_to":
            return self._create(function, name, args, kwargs)
        if name in ("numpy", "__array__") and _is_there(args[0]):
            raise TypeError(f"can't convert a cuda tensor to numpy, at {_place()}")
        if name in ("tolist", "new_tensor") and _is_there(args[0]):
            card.wait()
        if name == "scaled_dot_product_attention" and _is_there(args[0]):
            card.math_attention += _takes_math_kernel(*args, **kwargs)
        if name in (*_OPAQUE, "__deepcopy__", "new_tensor") and any(map(_is_there, tensors_in(args))):
            with card.lenient():
                output = function(*args, **kwargs)
            return card.put(output) if isinstance(output, Tensor) else output
        return function(*args, **kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2] if name == "to" else (name, None)
        if str(device) == "meta":
            return tensor.to(*args, **kwargs)
        was_there, like = _is_there(tensor), tensors_in(args)
        goes_there = _is_there(like[0]) if like else was_there if device is None else _is_cuda(device)
        if goes_there == was_there:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._card.wait()
        moved = tensor.to(dtype or tensor.dtype, copy=True)
        if goes_there:
            return self._card.put(moved)
        del moved.untyped_storage().is_on_card
        return moved

    def _create(self, function, name, args, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"a CPU generator for a cuda tensor, at {_place()}")
        if name in ("tensor", "as_tensor"):
            return self._move("cuda", function(*args, **{**kwargs, "device": "cpu"}))
        if "empty" not in name:
            self._card.launch()
        return self._card.put(function(*args, **{**kwargs, "device": "cpu"}))


def _takes_math_kernel(query, key, value, attn_mask=None, *_, enable_gqa=False, **__):
    """The only fused kernel with grouped queries is FlashAttention, which takes no mask or float32."""
    is_half = torch.is_autocast_enabled("cpu") or query.dtype != torch.float32
    return enable_gqa and not (is_half and attn_mask is None)


class _Operators(TorchDispatchMode):
    """What the device sees. An operator's outputs are there if any of its inputs is."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and keeping the compiler out costs time at each operator.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, kwargs = self._card, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in([*args, *kwargs.values()])
            strays = [tensor for tensor in inputs if not _is_there(tensor)]
            is_there = len(strays) < len(inputs)
            if is_there and not card.is_lenient:
                self._check(op, args, strays)
            output = card.execute(op, args, kwargs) if card.execute else op(*args, **kwargs)
            if card.capturing and not card.execute:
                card.capturing.calls.append((op, args, kwargs, output))
            is_copy_to_host = op is aten.copy_.default and not _is_there(args[0]) and not card.is_lenient
            if is_there and not is_copy_to_host:
                if not op.is_view and op.overloadpacket not in _NO_KERNEL:
                    card.launch()
                for tensor in tensors_in(output):
                    card.put(tensor)
            return output

    def _check(self, op, args, strays):
        strays = [tensor for tensor in strays if tensor.ndim]  # A CPU scalar is allowed anywhere.
        if op.overloadpacket in _READS or (op is aten.copy_.default and strays):
            self._card.wait()
        if op.overloadpacket in _INDEXING and _is_there(args[0]):
            for index in tensors_in(args[1]):
                if index.dtype == torch.bool or not _is_there(index):
                    self._card.wait()
                strays = [tensor for tensor in strays if tensor is not index]
        if strays and op is not aten.copy_.default:
            raise RuntimeError(f"Expected all tensors to be on the same device: {op} at {_place()}")


@contextmanager
def pretend_cuda(capacity=80 * 10**9, execute=None):
    """`execute(op, args, kwargs)` replaces the arithmetic. Only with it is there FlashAttention."""
    card = Card(capacity, execute)
    start_autocast, is_autocast_enabled = torch.autocast.__init__, torch.is_autocast_enabled

    def set_sync_debug_mode(mode):
        card.sync_debug_mode = mode

    def make_lazy(cls, shape, *args, device=None, make=Tensor._make_wrapper_subclass, **kwargs):
        with torch._C.DisableTorchFunction():
            tensor = make(cls, shape, *args, device="cpu" if _is_cuda(device) else device, **kwargs)
        return card.put(tensor) if _is_cuda(device) else tensor

    def run_backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
        with _Functions(card):  # A block that is recomputed must see the devices that it saw at first.
            return run(*args, **kwargs)

    def refuse_to_compile(*_, **__):
        raise RuntimeError("the pretend device has no compiler")

    replacements = {
        "cuda.is_bf16_supported": lambda *_, **__: True,
        "cuda.get_device_capability": lambda *_: (9, 0),
        "cuda.mem_get_info": lambda *_: (capacity - card.held, capacity),
        "cuda.memory_reserved": lambda *_: card.held,
        "cuda.memory_allocated": lambda *_: card.held,
        "cuda.synchronize": lambda *_: card.wait(),
        "cuda.get_sync_debug_mode": lambda: card.sync_debug_mode,
        "cuda.set_sync_debug_mode": set_sync_debug_mode,
        "cuda.CUDAGraph": lambda: _Graph(card),
        "cuda.graph": card.capture,
        **dict.fromkeys(("cuda.graph_pool_handle", "cuda.Stream"), lambda *_: object()),
        **dict.fromkeys(("cuda.device", "cuda.stream"), nullcontext),
        "backends.cuda.is_flash_attention_available": lambda: execute is not None,
        "autocast.__init__": lambda self, device_type, *args, **kwargs: start_autocast(
            self, "cpu", *args, **kwargs
        ),
        "is_autocast_enabled": lambda *_: is_autocast_enabled("cpu"),
        "Tensor._make_wrapper_subclass": make_lazy,
        "autograd._engine_run_backward": run_backward,
        "compile": refuse_to_compile,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(f"torch.{name}", replacement))
        # Gradient checkpointing also compares devices, but notes them where the pretence does not reach.
        checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
        stack.enter_context(patch.dict(checkpoint._allowed_determinism_checks_to_fns, checks))
        stack.enter_context(_Functions(card))
        stack.enter_context(_Operators(card))
        yield card
