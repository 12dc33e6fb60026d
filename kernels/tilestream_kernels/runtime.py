"""Compiles the .cu files with CuPy and runs them on PyTorch's memory and current stream."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .caches import ensure_cupy_cache


def source(module: str) -> str:
    """The complete CUDA C text of `module`.cu."""
    return "".join((files(__package__) / name).read_text("utf-8") for name in ("common.cuh", f"{module}.cu"))


def launch(module: str, kernel: str, blocks: int, threads: int, *arguments: torch.Tensor | int) -> None:
    """Queue a kernel. Tensors arrive as pointers and integers as `i64`."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    device = tensors[0].device
    if not all(tensor.is_contiguous() and tensor.device == device for tensor in tensors):
        raise ValueError(f"{kernel} needs contiguous tensors on one device")
    words = [argument.data_ptr() if isinstance(argument, torch.Tensor) else int(argument) for argument in arguments]
    if blocks:
        run(module, kernel, device, int(blocks), threads, words)


def run(module: str, kernel: str, device: torch.device, blocks: int, threads: int, words: list[int]) -> None:
    cupy = _cupy()
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)):
        _compiled(module).get_function(kernel)((blocks,), (threads,), tuple(map(np.int64, words)))


def load(module: str, device: torch.device) -> None:
    """Compile a module for a GPU and load it there now. This raises an error if its kernels cannot run."""
    with _cupy().cuda.Device(device.index):
        _compiled(module).compile()


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy a small table to the device without waiting for the work queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def scratch(size: int, device: torch.device, pinned: bool = False) -> torch.Tensor:
    """Uninitialised bytes. Large GPU buffers come in few sizes, so that the allocator can reuse them."""
    step = 1 << max(0, int(size).bit_length() - 4) if pinned or device.type == "cuda" else 1
    return torch.empty(blocks_for(size, step) * step, dtype=torch.uint8, device=device, pin_memory=pinned)[:size]


def blocks_for(items: int, per_block: int) -> int:
    return -(-int(items) // per_block)


@cache
def _compiled(module: str) -> Any:
    return _cupy().RawModule(code=source(module))


@cache
def _cupy() -> Any:
    ensure_cupy_cache()
    import cupy

    return cupy
