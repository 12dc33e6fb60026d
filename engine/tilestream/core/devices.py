"""Where pixels are made: in our CUDA kernels or on the CPU."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

from tilestream_kernels.runtime import scratch

from .errors import InputError
from .host_memory import host_bytes


class _SideWork:
    """Counts the threads that are at work on side streams."""

    def __init__(self) -> None:
        self.changed, self.threads = threading.Condition(), 0

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        with self.changed:
            self.threads += 1
        try:
            yield
        finally:
            with self.changed:
                self.threads -= 1
                self.changed.notify_all()


_side_work = _SideWork()


@dataclass(frozen=True)
class Device:
    memory: torch.device
    kernels: bool
    """Whether pixel work runs in `tilestream_kernels`. Tests run them in the CPU's memory too."""

    @property
    def is_cuda(self) -> bool:
        return self.memory.type == "cuda"

    def usable_bytes(self) -> int:
        """The GPU's memory, less what other processes hold."""
        return torch.cuda.mem_get_info(self.memory)[0] + torch.cuda.memory_reserved(self.memory)

    def empty(self, *shape: int) -> torch.Tensor:
        """Uninitialised bytes."""
        size = math.prod(shape)
        return (scratch(size, self.memory) if self.is_cuda else host_bytes(size)).view(shape)

    @contextmanager
    def side_stream(self, lane: int) -> Iterator[None]:
        """Queue GPU work beside the caller's, ahead of it in priority, and finish it on leaving."""
        if not self.is_cuda:
            yield
            return
        stream = _stream(self.memory, lane)
        with _side_work.taking_part(), torch.cuda.device(self.memory), torch.cuda.stream(stream):
            yield
            stream.synchronize()


CPU = Device(torch.device("cpu"), kernels=False)

DeviceLike = str | torch.device | Device


def resolve_device(device: DeviceLike) -> Device:
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    if isinstance(device, Device):
        return device
    name = str(device).lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return CPU
    kind, _, number = name.partition(":")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise InputError("no CUDA GPU is available; use --device cpu, or see `tilestream doctor`")
    index = int(number) if number else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no {name}; use a number below {torch.cuda.device_count()}")
    if find_spec("cupy") is None:
        raise InputError("decoding on the GPU needs CuPy; install cupy-cuda13x, or use --device cpu")
    return Device(torch.device("cuda", index), kernels=True)


def has_bfloat16(gpu: torch.device) -> bool:
    """Whether the GPU has bfloat16 arithmetic. PyTorch emulates it slowly on cards before Ampere."""
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def record_stream(*tensors: torch.Tensor) -> None:
    """Say that the current CUDA stream reads what another made, whose allocator must then not reuse it early."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


@contextmanager
def side_streams_paused() -> Iterator[None]:
    """For capturing a CUDA graph, which fails if any thread waits for the whole device, as DALI may."""
    with _side_work.changed:
        _side_work.changed.wait_for(lambda: not _side_work.threads)
        yield


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    # PyTorch caches freed memory by stream, so new streams for every pass would each keep their own.
    return torch.cuda.Stream(device, priority=-1)
