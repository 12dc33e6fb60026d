"""The CPU or a GPU, behind one interface: memory, copies, streams, events, graphs and precision.

Everything here also works on the CPU, so the code that calls it has no branch that only a GPU reaches.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from tilestream_kernels.runtime import scratch

from .daemon_pool import DaemonCall, current_call
from .errors import InputError, one_line
from .gpu_support import kernel_problem, survey_gpus
from .host_memory import host_bytes

T = TypeVar("T")

# The first calls choose cuDNN's algorithms and compile, which is not possible during a capture.
_CALLS_BEFORE_CAPTURE = 3


@dataclass(frozen=True)
class Device:
    memory: torch.device
    kernels: bool
    """Whether pixels are processed by `tilestream_kernels`. Tests also run those kernels in host memory."""

    @classmethod
    def of(cls, memory: torch.device) -> "Device":
        """The device that holds a tensor, as in `Device.of(tensor.device)`."""
        return cls(memory, kernels=memory.type == "cuda" and not kernel_problem(memory.index))

    @property
    def for_decoding(self) -> "Device":
        """Where slides are decoded and cropped. That is the CPU for a GPU on which our kernels cannot run."""
        return self if self.kernels else CPU

    @property
    def is_cuda(self) -> bool:
        return self.memory.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.memory) if self.is_cuda else "cpu"

    def choose(self, *, gpu: T, cpu: T) -> T:
        """One of two values, such as a batch size, according to the kind of device."""
        return gpu if self.is_cuda else cpu

    @property
    def capability(self) -> tuple[int, int]:
        """The GPU's compute capability, or (0, 0) for the CPU."""
        return torch.cuda.get_device_capability(self.memory) if self.is_cuda else (0, 0)

    @property
    def has_bfloat16(self) -> bool:
        """Whether the hardware has bfloat16 arithmetic. PyTorch emulates it slowly elsewhere."""
        return self.capability >= (8, 0) if self.is_cuda else _cpu_has_bfloat16()

    def automatic_precision(self, preferred: str = "bfloat16") -> str:
        """What `--precision auto` means: float32 on the CPU, and float16 on a GPU that has no bfloat16."""
        return self.choose(gpu=preferred if self.has_bfloat16 else "float16", cpu="float32")

    def autocast(self, precision: str, cache_enabled: bool = True) -> torch.autocast:
        """Mixed precision in float16 or bfloat16. With float32 it does nothing."""
        is_mixed = precision != "float32"
        dtype = getattr(torch, precision) if is_mixed else None
        return torch.autocast(self.memory.type, dtype, enabled=is_mixed, cache_enabled=cache_enabled)

    def memory_budget(self, gpu_fraction: float, cpu_bytes: int) -> int:
        """A fraction of the GPU's total memory. It does not depend on what is free, so results are reproducible."""
        if not self.is_cuda:
            return cpu_bytes
        return int(torch.cuda.get_device_properties(self.memory).total_memory * gpu_fraction)

    def usable_bytes(self, on_cpu: int = 0) -> int:
        """The GPU's memory, less what other processes hold. For the CPU it returns `on_cpu`."""
        if not self.is_cuda:
            return on_cpu
        return torch.cuda.mem_get_info(self.memory)[0] + torch.cuda.memory_reserved(self.memory)

    def free_bytes(self, on_cpu: int = 0) -> int:
        """The GPU memory that new tensors can take. For the CPU it returns `on_cpu`."""
        return self.usable_bytes() - torch.cuda.memory_allocated(self.memory) if self.is_cuda else on_cpu

    def release_cached_memory(self) -> None:
        """Return PyTorch's unused GPU memory to the driver, where other streams and libraries can take it."""
        with self.selected():
            torch.cuda.empty_cache()

    def empty(self, *shape: int) -> torch.Tensor:
        """Uninitialised bytes on the device."""
        size = math.prod(shape)
        return (scratch(size, self.memory) if self.is_cuda else host_bytes(size)).view(shape)

    def staging_buffer(self, size: int) -> torch.Tensor:
        """Uninitialised host bytes that will be copied to the device. They are pinned for a GPU."""
        return scratch(size, CPU.memory, pinned=True) if self.is_cuda else host_bytes(size)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor in memory from which `upload` can copy it without waiting. Call this in a loader thread."""
        return tensor.pin_memory() if self.is_cuda and tensor.is_cpu else tensor

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device without waiting for the work that is queued there."""
        return self.pinned(tensor).to(self.memory, non_blocking=self.is_cuda)

    def selected(self) -> AbstractContextManager[object]:
        """Make this the thread's current GPU inside a `with` block."""
        return torch.cuda.device(self.memory) if self.is_cuda else nullcontext()

    def select(self) -> None:
        """Make this the thread's current GPU from now on."""
        if self.is_cuda:
            torch.cuda.set_device(self.memory)

    def synchronize(self) -> None:
        """Wait for the work on the current stream."""
        if self.is_cuda:
            torch.cuda.current_stream(self.memory).synchronize()

    @contextmanager
    def side_stream(self, lane: int) -> Iterator[None]:
        """Queue the block's work on the high-priority stream with this number, and wait for it on leaving."""
        with _side_stream_users.counted(), self.selected(), _on_stream(_stream(self, lane, priority=-1)):
            yield
            self.synchronize()

    def on_current_stream(self, work: Callable[[], T]) -> Callable[[], T]:
        """Wrap `work`, so that it uses this thread's current stream in whichever thread it is called."""
        stream = torch.cuda.current_stream(self.memory) if self.is_cuda else None

        def wrapped() -> T:
            with self.selected(), _on_stream(stream):
                return work()

        return wrapped

    @contextmanager
    def forked_stream(self) -> Iterator[Callable[[], None]]:
        """Queue the block's work beside that of the current stream. Call the yielded function before using it."""
        with _forked(_stream(self, 0, priority=0)) as join:
            yield join


CPU = Device(torch.device("cpu"), kernels=False)

DeviceLike = str | torch.device | Device


def resolve_device(device: DeviceLike, warn: bool = True) -> Device:
    """`auto`, `cpu`, `cuda` or `cuda:N`. With `warn`, it says once if a GPU is unused or cannot decode slides."""
    if isinstance(device, Device):
        return device
    name = str(device).lower()
    if name == "cpu":
        return CPU
    kind, _, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or (number and not number.isdecimal())):
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    gpus = survey_gpus()
    if not gpus.usable and name != "auto":
        raise InputError(gpus.problem or "no CUDA GPU is available; use --device cpu, or see `tilestream doctor`")
    if warn and gpus.problem and not number:
        _warn_once(gpus.problem if gpus.usable else f"this job runs on the CPU: {gpus.problem}")
    if not gpus.usable:
        return CPU
    index = int(number) if number else torch.cuda.current_device()
    if index not in gpus.usable:
        if not number:
            index = gpus.usable[0]
        elif index in gpus.unusable:
            raise InputError(f"{name} cannot be used, because {gpus.unusable[index]}")
        else:
            raise InputError(f"there is no {name}; use a number below {len(gpus.usable) + len(gpus.unusable)}")
    if warn and (problem := kernel_problem(index)):
        _warn_once(f"models run on the GPU, but slides are decoded on the CPU, because {problem}")
    return Device.of(torch.device("cuda", index))


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("tilestream").warning("warning: %s", message)


def gpu_count() -> int:
    """The number of GPUs that this installation can use."""
    return len(survey_gpus().usable)


def record_stream(*tensors: torch.Tensor) -> None:
    """Tell the allocator that the current stream reads tensors from another, so that it does not reuse them early."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Download:
    """A copy to the host that starts now, and that any thread can wait for later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._finished = _recorded_event(tensor.device, blocking=True)

    def result(self) -> torch.Tensor:
        if self._finished is not None:
            self._finished.synchronize()
        return self._copy


class DeviceTimer:
    """Times the work that a `with` block queues. A GPU may still be doing it when the block ends."""

    def __init__(self, device: Device) -> None:
        self._memory = device.memory

    def __enter__(self) -> "DeviceTimer":
        self._started, self._first_event = time.perf_counter(), _recorded_event(self._memory, enable_timing=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._ended, self._last_event = time.perf_counter(), _recorded_event(self._memory, enable_timing=True)

    def idle_seconds(self) -> float:
        """How long ago the device finished the work. This waits until it has."""
        now = time.perf_counter()
        if self._first_event is not None and self._last_event is not None:
            self._last_event.synchronize()
            self._ended = max(self._ended, self._started + self._first_event.elapsed_time(self._last_event) / 1000)
        return max(0.0, now - self._ended)


class GraphedFunction(Generic[T]):
    """Calls a function of tensors with fixed shapes. On a GPU, later calls replay it as a CUDA graph.

    The result of a call is valid until the next call.
    """

    def __init__(self, function: Callable[[Sequence[torch.Tensor]], T], device: Device, enabled: bool = True) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device.memory) if enabled and device.is_cuda else None
        self._calls = 0

    def __call__(self, inputs: Sequence[torch.Tensor]) -> T:
        self._calls += 1
        if self._stream is None or self._calls <= _CALLS_BEFORE_CAPTURE:
            with _forked(self._stream) as join:
                outputs = self._function(inputs)
            join()
            return outputs
        if self._calls == _CALLS_BEFORE_CAPTURE + 1:
            self._capture(inputs)
        for captured, fresh in zip(self._inputs, inputs, strict=True):
            captured.copy_(fresh)
        self._graph.replay()
        return self._outputs

    def _capture(self, inputs: Sequence[torch.Tensor]) -> None:
        self._graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
        # A capture fails if any thread waits for the whole device. DALI may do that in a side stream's thread, and
        # when the garbage collector frees one of its pipelines.
        gc.collect()
        gc.disable()
        try:
            capturing = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
            with _side_stream_users.excluded(), capturing:
                self._outputs = self._function(self._inputs)
        except RuntimeError as error:
            if "capture" not in str(error):
                raise
            raise InputError(f"the step does not fit a CUDA graph ({one_line(error)}); give --no-cuda-graph") from error
        finally:
            gc.enable()


class _ThreadCounter:
    """Counts the threads inside `counted`, so that `excluded` can wait until there is none.

    It does not wait for an overdue call, which may never return.
    """

    def __init__(self) -> None:
        self._changed, self._calls = threading.Condition(), list[DaemonCall[Any] | None]()

    @contextmanager
    def counted(self) -> Iterator[None]:
        with self._changed:
            self._calls.append(current_call())
        try:
            yield
        finally:
            with self._changed:
                self._calls.remove(current_call())
                self._changed.notify_all()

    @contextmanager
    def excluded(self) -> Iterator[None]:
        with self._changed:
            while not all(call and call.is_overdue for call in self._calls):
                self._changed.wait(timeout=1)
            yield


_side_stream_users = _ThreadCounter()


@cache
def _stream(device: Device, lane: int, priority: int) -> torch.cuda.Stream | None:
    # PyTorch caches freed memory for each stream, so new streams for every epoch would each keep their own.
    return torch.cuda.Stream(device.memory, priority=priority) if device.is_cuda else None


def _on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


@contextmanager
def _forked(stream: torch.cuda.Stream | None) -> Iterator[Callable[[], None]]:
    if stream is None:
        yield lambda: None
        return
    main = torch.cuda.current_stream(stream.device)
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        yield lambda: main.wait_stream(stream)


def _recorded_event(memory: torch.device, **kind: bool) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(memory).record_event(torch.cuda.Event(**kind)) if memory.type == "cuda" else None


@cache
def _cpu_has_bfloat16() -> bool:
    from llvmlite.binding import get_host_cpu_features

    return bool(get_host_cpu_features().get("avx512bf16"))
