"""A GPU made of CPU tensors, so that `device="cuda"` runs unchanged where there is none.

Tensors that would be on the GPU say so, and refuse what CUDA refuses: operands on two devices,
`.numpy()`, and waiting during a graph's capture. New memory holds NaN. A graph records operations
with the memory that they used, and replays them. Triton's kernels run in its interpreter.

It shows that the logic is right, and nothing of races, drivers, tensor cores' rounding or speed.
"""

import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
MEMORY = 64 * 2**20
PROPERTIES = SimpleNamespace(name="simulator", major=8, minor=0, multi_processor_count=2)

# These may be given tensors on both devices.
_MIXING = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "unique"}

waits = []
"""The name of each operation for which the host has had to wait."""
launches = []
"""The name of each kernel that the host has launched, or "graph"."""
downloads = []
"""The bytes of each queued copy to the host."""
_capture, _current = threading.local(), threading.local()


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def _tensors(*nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _wait(name):
    if getattr(_capture, "graph", None):
        raise RuntimeError(f"{name} is not permitted while a stream is capturing")
    waits.append(name)


def _queue(function, args, kwargs):
    """Run an operation of the GPU. A graph keeps it, and then it gives only garbage for now."""
    result = function(*args, **kwargs)
    sources = {id(tensor.untyped_storage()) for tensor in _tensors(args, kwargs)}
    is_new = [id(tensor.untyped_storage()) not in sources for tensor in _tensors(result)]
    new = [tensor for tensor, fresh in zip(_tensors(result), is_new, strict=True) if fresh]
    for tensor in new:
        if tensor.nbytes > MEMORY:
            raise torch.OutOfMemoryError("CUDA out of memory")
        tensor.untyped_storage().on_gpu = True
        if "empty" in function.__name__ and tensor.is_floating_point():
            tensor.detach().fill_(torch.nan)
    if graph := getattr(_capture, "graph", None):
        graph.operations.append((function, args, kwargs, result, is_new))
    return result


class Event:
    def __init__(self, enable_timing=False):
        self.record()

    def record(self):
        self.after, self.time = len(launches), time.perf_counter()

    def elapsed_time(self, later):
        return (later.time - self.time) * 1000

    def synchronize(self):
        _wait("event" if self.after < len(launches) else "the latest launch")


class Stream:
    device = GPU

    def __init__(self, device=None, priority=0):
        pass

    def record_event(self):
        return Event()

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _wait("synchronize")


_DEFAULT = Stream()


@contextmanager
def _on_stream(stream):
    before, _current.stream = getattr(_current, "stream", _DEFAULT), stream
    try:
        yield
    finally:
        _current.stream = before


class Graph:
    def __init__(self):
        self.operations = []

    def capture_begin(self, pool, capture_error_mode):
        assert _current.stream is not _DEFAULT, "the default stream cannot capture"
        _capture.graph = self

    def capture_end(self):
        _capture.graph = None

    def replay(self):
        launches.append("graph")
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, result, is_new in self.operations:
                again = _tensors(function(*args, **kwargs))
                for target, source, fresh in zip(_tensors(result), again, is_new, strict=True):
                    if fresh:
                        target.copy_(source)


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in ("device", "_parse_to", "untyped_storage"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, *args, **kwargs)
        tensors = _tensors(args, kwargs)
        there = any(map(on_gpu, tensors))
        if name == "__get__" and there:
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            return answers.get(function.__self__.__name__, function(*args))
        if kwargs.pop("pin_memory", False):
            result = function(*args, **kwargs)
            result.untyped_storage().pinned = True
            return result
        if kwargs.get("device") is not None:
            if torch.device(kwargs["device"]).type != "cuda":
                return function(*args, **kwargs)
            kwargs["device"] = CPU
            if name in ("tensor", "as_tensor") and not there:
                _wait(name)
                return _queue(torch.clone, [function(*args, **kwargs)], {})
        elif not there:
            return function(*args, **kwargs)
        elif name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif hosted := [each for each in tensors if each.ndim and not on_gpu(each)]:
            indexes = name in _INDEXING and on_gpu(args[0])
            if not (indexes or name in _MIXING):
                raise RuntimeError(f"{name}: expected all tensors to be on the same device")
            if name == "__setitem__" and any(each is args[2] for each in hosted):
                torch._check(not _tensors(args[1]), lambda: "expected values on the same device")
            if indexes or (name == "copy_" and not _overlaps(hosted[0], **kwargs)):
                _wait(name)
            elif name == "copy_" and hosted[0] is args[0]:
                downloads.append(args[0].nbytes)
        if name in _WAITING:
            _wait(name)
        return _queue(function, args, kwargs)


def _overlaps(host_tensor, non_blocking=False):
    return non_blocking and hasattr(host_tensor.untyped_storage(), "pinned")


def _move(name, tensor, *args, copy=False, **kwargs):
    if name in ("cpu", "cuda"):
        args = (name,)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
        device = GPU
    source = GPU if on_gpu(tensor) else tensor.device
    target, dtype = (device or source).type, dtype or tensor.dtype
    if "cuda" not in (source.type, target) or target == "meta":
        return tensor.to(target, dtype, copy=copy)
    if source.type == target:
        return _queue(Tensor.to, (tensor, dtype), {"copy": copy})
    if not (non_blocking if target == "cpu" else _overlaps(tensor, non_blocking)):
        _wait(name)
    if target == "cpu":
        return tensor.to(dtype, copy=True)
    return _queue(Tensor.to, (tensor, dtype), {"copy": True})


def launching(run):
    """Wraps a Triton kernel's `run`."""

    def launch(kernel, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if not all(map(on_gpu, _tensors(args))):
                raise ValueError("a pointer argument cannot be accessed from Triton (CPU tensor)")
            # The kernels index them as if they were.
            assert all(tensor.is_contiguous() for tensor in _tensors(args))
            if graph := getattr(_capture, "graph", None):
                return graph.operations.append((run, (kernel, *args), kwargs, None, []))
            launches.append(kernel.__name__)
            return run(kernel, *args, **kwargs)

    return launch


@contextmanager
def simulated_gpu():
    """For this thread and those that it starts. Kernels need `launching` as well."""
    start = threading.Thread.start

    def start_with_gpu(thread):
        run = thread.run

        def run_with_gpu():
            with _Devices():
                run()

        thread.run = run_with_gpu
        start(thread)

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: PROPERTIES,
        "mem_get_info": lambda _: (MEMORY, MEMORY),
        "device": lambda _: nullcontext(),
        "default_stream": lambda _=None: _DEFAULT,
        "current_stream": lambda _=None: getattr(_current, "stream", _DEFAULT),
        "stream": _on_stream,
        "synchronize": lambda _=None: _DEFAULT.synchronize(),
        "is_current_stream_capturing": lambda: bool(getattr(_capture, "graph", None)),
        "Event": Event,
        "Stream": Stream,
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple("torch.cuda", **cuda))
        stack.enter_context(patch.object(torch._C, "_host_emptyCache", lambda: None, create=True))
        stack.enter_context(patch.object(Tensor, "record_stream", lambda *_: None))
        stack.enter_context(patch.object(threading.Thread, "start", start_with_gpu))
        stack.enter_context(_Devices())
        yield
