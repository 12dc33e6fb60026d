"""Makes augmented views of tiles with DALI, on the device that holds them."""

import os
import queue
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ..core.errors import InputError
from ..core.threads import core_count
from .view_specs import LUMA, View

_GPU_THREADS = 2


class Views:
    """Turns uint8 tiles [N, H, W, 3] into one tensor [N, 3, size, size] for each view, channels last in memory.

    Values are scaled to 0..1, less `mean` and over `std`. With `dtype=torch.uint8` they stay bytes.
    """

    def __init__(
        self,
        views: Sequence[View],
        mean: Sequence[float] = (0, 0, 0),
        std: Sequence[float] = (1, 1, 1),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if not views:
            raise InputError("there are no views to make; give some, such as moco_views()")
        if not (find_spec("nvidia") and find_spec("nvidia.dali")):
            raise InputError("views need DALI, which runs on Linux; install nvidia-dali-cuda130")
        self.views, self.dtype = list(views), dtype
        self._scale, self._shift = 1 / (255 * np.array(std, float)), -np.array(mean, float) / std
        # A pipeline serves one thread at a time, and only the process that made it.
        self._idle: dict[tuple[int, torch.device, int], queue.SimpleQueue[_Pipeline]] = defaultdict(queue.SimpleQueue)

    def __call__(self, images: torch.Tensor, seed: int | Sequence[int] | None = None) -> list[torch.Tensor]:
        """The same `seed` gives the same views. On a GPU this waits for the current CUDA stream."""
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1:] != (images.shape[1], images.shape[1], 3):
            raise InputError(f"expected square uint8 tiles [N, H, H, 3], not {images.dtype} {list(images.shape)}")
        count, side, rng = len(images), images.shape[1], np.random.default_rng(seed)
        capacity = 1 << (count - 1).bit_length()
        idle = self._idle[os.getpid(), images.device, capacity]
        try:
            pipeline = idle.get_nowait()
        except queue.Empty:
            pipeline = _Pipeline(self, images.device, capacity)
        made = pipeline.run(images.contiguous(), [view.draw(count, side, rng) for view in self.views])
        idle.put(pipeline)
        return made

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": defaultdict(queue.SimpleQueue)}


class _Pipeline:
    def __init__(self, owner: Views, device: torch.device, capacity: int) -> None:
        from nvidia.dali import pipeline_def

        self._dtype, self._is_cuda = owner.dtype, device.type == "cuda"
        self._scale, self._shift = (
            torch.tensor(values, dtype=torch.float32, device=device) for values in (owner._scale, owner._shift)
        )
        # DALI rewrites the definition's `if`s to run each branch on only the tiles that take it.
        self._dali = pipeline_def(enable_conditionals=True)(_definition)(
            owner.views,
            self._is_cuda,
            batch_size=capacity,
            num_threads=_GPU_THREADS if self._is_cuda else core_count(),
            device_id=device.index if self._is_cuda else None,
            prefetch_queue_depth=1,
        )
        self._dali.build()

    def run(self, images: torch.Tensor, numbers: list[dict[str, Any]]) -> list[torch.Tensor]:
        # DALI works on streams of its own, and on memory that it does not own.
        self._finish(images)
        self._dali.feed_input("tiles", images if self._is_cuda else images.numpy())
        for number, own in enumerate(numbers):
            for name, values in own.items():
                self._dali.feed_input(f"{name}{number}", values)
        outputs = [from_dlpack(output.as_tensor()) for output in self._dali.run()]
        made = [self._converted(output).permute(0, 3, 1, 2) for output in outputs]
        self._finish(images)
        return made

    def _converted(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._dtype == torch.uint8:
            return pixels.clone()
        return torch.addcmul(self._shift, pixels, self._scale, out=torch.empty_like(pixels, dtype=self._dtype))

    def _finish(self, images: torch.Tensor) -> None:
        if self._is_cuda:
            torch.cuda.current_stream(images.device).synchronize()


def _definition(views: list[View], on_gpu: bool) -> Any:
    from nvidia.dali import fn

    tiles = fn.external_source(name="tiles", device="gpu" if on_gpu else "cpu", layout="HWC", no_copy=True)
    outputs = []
    for number, view in enumerate(views):
        outputs.append(_define_view(tiles, number, view, on_gpu))
    return tuple(outputs)


def _define_view(tiles: Any, number: int, view: View, on_gpu: bool) -> Any:
    from nvidia.dali import fn, types

    names = view.draw(1, view.size, np.random.default_rng(0))
    drawn = {name: fn.external_source(name=f"{name}{number}") for name in names}
    x = fn.resize(tiles, size=[view.size] * 2, roi_start=drawn["start"], roi_end=drawn["end"], minibatch_size=128)
    x = fn.brightness(x, brightness=drawn["brightness"])
    # On a GPU the conversion is a launch for each tile. On the CPU the matrix is twenty times slower.
    if on_gpu:
        grey = fn.coord_transform(x, M=LUMA.tolist(), dtype=types.UINT8)
    else:
        grey = fn.color_space_conversion(x, image_type=types.RGB, output_type=types.GRAY)
    # DALI would pivot on 128, which is far from the grey of an H&E tile.
    x = fn.contrast(x, contrast=drawn["contrast"], contrast_center=fn.reductions.mean(grey).cpu())
    x = fn.coord_transform(x, M=drawn["colour"], dtype=types.UINT8)
    if drawn["is_blurred"]:
        x = fn.gaussian_blur(x, sigma=drawn["sigma"])
    if view.solarise_chance:
        x = x ^ ((x >= drawn["threshold"]) * types.Constant(255, types.UINT8))
    return x
