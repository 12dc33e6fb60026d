"""Augmented views of tiles: their description, and the DALI pipeline that makes them on the tiles' device."""

import math
import os
import queue
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from ..core import forks
from ..core.devices import Device
from ..core.errors import InputError
from ..core.gpu_support import install_extra
from ..core.threads import core_count

_GPU_THREADS = 2
LUMA = np.array([0.299, 0.587, 0.114])
_CROP_TRIES = 10
_NO_SOLARISATION = 256
# The optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston 2001).
_HED = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
# A rotation by 0 to 3 quarter turns is these flips of y and x, followed by a transposition if it is odd.
_QUARTER_TURN_FLIPS = np.array([[False, False], [False, True], [True, True], [True, False]])


@dataclass(frozen=True)
class View:
    """One augmented view: a crop, flips, a rotation, HED stain augmentation, colour jitter, blur and solarising.

    The defaults are those of Zhu et al. 2022, with the ranges of crop and blur from their code.
    """

    size: int = 299
    area: tuple[float, float] = (0.2, 1.0)
    """The fraction of the tile that the crop covers."""
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    flip_chance: float = 0.5
    """For each axis."""
    jitter_chance: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1
    """As a fraction of the colour circle."""
    grey_chance: float = 0.2
    blur_chance: float = 0.5
    blur: tuple[float, float] = (0.1, 2.0)
    """Sigma, in pixels."""
    solarise_chance: float = 0.0
    rotate90: bool = False
    """Rotate by 0, 90, 180 or 270 degrees, each equally often."""
    hed: float = 0.0
    """Multiply each stain's optical density by 1 ± this, and shift it by ± this. 0.05 is light, and 0.2 is strong."""
    hed_chance: float = 1.0

    def __post_init__(self) -> None:
        limits = {"size": (1, 4096), "area": (1e-4, 1), "aspect": (0.1, 10), "blur": (0.01, 40), "hue": (0, 0.5)}
        for name, value in vars(self).items():
            low, high = limits.get(name, (0, 1))
            if np.shape(value) != np.shape(getattr(View, name)):
                raise InputError(f"a view's {name} must be like {getattr(View, name)}, not {value}")
            if not (np.diff([low, *np.ravel(value), high]) >= 0).all():
                raise InputError(f"a view's {name} must be from {low} to {high}, in rising order, not {value}")

    def draw(self, count: int, side: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        """Draw the operations' arguments for `count` tiles of `side` pixels. DALI's own draws could not be resumed."""

        def sometimes(chance: float, shape: tuple[int, ...] = ()) -> NDArray[np.bool_]:
            return rng.random((count, *shape)) < chance

        start, end = self._crops(count, side, rng)
        flipped, switches = sometimes(self.flip_chance, (2,)), {}
        if self.rotate90:
            quarter_turns = rng.integers(4, size=count)
            flipped ^= _QUARTER_TURN_FLIPS[quarter_turns]
            switches["is_transposed"] = quarter_turns % 2 == 1
        strengths = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        changes = rng.uniform(-1, 1, (count, 4)) * strengths
        changes[~sometimes(self.jitter_chance)] = 0
        brightness, contrast, saturation, hue = changes.T
        colour = _rotate_hue(hue) @ _saturate(1 + saturation)
        arguments = {
            # A region that ends before it starts is flipped.
            "start": np.where(flipped, end, start),
            "end": np.where(flipped, start, end),
            "brightness": 1 + brightness,
            "contrast": 1 + contrast,
            "colour": _saturate(1.0 - sometimes(self.grey_chance)) @ colour,
            "sigma": rng.uniform(*self.blur, count),
        }
        if self.solarise_chance:
            arguments["threshold"] = np.where(sometimes(self.solarise_chance), 128, _NO_SOLARISATION)
        if self.hed:
            arguments |= _hed_transform(*rng.uniform(-self.hed, self.hed, (2, count, 3)))
            switches["is_restained"] = sometimes(self.hed_chance)
        as_floats = {name: values.astype(np.float32) for name, values in arguments.items()}
        return as_floats | switches | {"is_blurred": sometimes(self.blur_chance)}

    def _crops(self, count: int, side: int, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        """As torchvision's RandomResizedCrop: the first of ten tries that fits, else the whole tile."""
        area = rng.uniform(*self.area, (count, _CROP_TRIES, 1)) * side**2
        aspect = np.exp(
            rng.uniform(math.log(self.aspect[0]), math.log(self.aspect[1]), (count, _CROP_TRIES, 1)) * (-1, 1)
        )
        tries = np.maximum(np.rint(np.sqrt(area * aspect)), 1)
        tries = np.concatenate([tries, np.full((count, 1, 2), side)], axis=1)
        sides = tries[np.arange(count), (tries <= side).all(axis=2).argmax(axis=1)]
        start = np.floor(rng.random((count, 2)) * (side - sides + 1))
        return start, start + sides


def moco_views(size: int = 299) -> list[View]:
    return [View(size), View(size)]


def multi_crop_views(size: int = 224, local_size: int = 96, local_crops: int = 8) -> list[View]:
    """DINO's two global and several local crops (Caron et al. 2021), with vertical flips too."""
    whole = View(size, area=(0.4, 1.0), saturation=0.2, blur_chance=1.0)
    solarised = View(size, area=(0.4, 1.0), saturation=0.2, blur_chance=0.1, solarise_chance=0.2)
    return [whole, solarised, *[View(local_size, area=(0.05, 0.4), saturation=0.2)] * local_crops]


def _hed_transform(gains: NDArray[Any], shifts: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Unmixing, changing the stains and mixing again (Tellez et al. 2018) is one affine map of log(RGB)."""
    matrix = _HED.T @ ((1 + gains)[:, :, None] * np.linalg.inv(_HED.T))
    return {"stain_matrix": matrix, "stain_offset": math.log(255) * (1 - matrix.sum(axis=2)) - shifts @ _HED}


def _saturate(factors: NDArray[Any]) -> NDArray[np.float64]:
    return LUMA + factors[:, None, None] * (np.eye(3) - LUMA)


def _rotate_hue(turns: NDArray[Any]) -> NDArray[np.float64]:
    """A rotation about the grey axis, the linear map nearest to a shift of HSV's hue."""
    angles = 2 * math.pi * turns[:, None, None]
    across = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return 1 / 3 + np.cos(angles) * (np.eye(3) - 1 / 3) + np.sin(angles) * across


def require_dali(feature: str) -> None:
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise InputError(f"{feature} needs NVIDIA's DALI library, even without a GPU; {install_extra()}")


class Views:
    """Turns uint8 tiles [N, H, W, 3] into one tensor [N, 3, size, size] for each view, channels last in memory.

    Values are scaled to 0..1, then normalised with `mean` and `std`. With `dtype=torch.uint8` they stay bytes.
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
        require_dali("augmentation")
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
            pipeline = _Pipeline(self, Device.of(images.device), capacity)
        made = pipeline.run(images.contiguous(), [view.draw(count, side, rng) for view in self.views])
        idle.put(pipeline)
        return made

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": defaultdict(queue.SimpleQueue)}


class _Pipeline:
    def __init__(self, owner: Views, device: Device, capacity: int) -> None:
        from nvidia.dali import pipeline_def

        self._dtype, self._device = owner.dtype, device
        self._scale, self._shift = (
            torch.tensor(values, dtype=torch.float32, device=device.memory) for values in (owner._scale, owner._shift)
        )
        # DALI rewrites the definition's `if`s to run each branch on only the tiles that take it.
        self._dali = pipeline_def(enable_conditionals=True)(_definition)(
            owner.views,
            device.is_cuda,
            batch_size=capacity,
            num_threads=device.choose(gpu=_GPU_THREADS, cpu=core_count()),
            device_id=device.choose(gpu=device.memory.index, cpu=None),
            prefetch_queue_depth=1,
        )
        forks.destroy_only_in_this_process(self._dali, owner=self)
        self._dali.build()

    def run(self, images: torch.Tensor, arguments: list[dict[str, Any]]) -> list[torch.Tensor]:
        # DALI works on streams of its own, and on memory that it does not own.
        self._device.synchronize()
        self._dali.feed_input("tiles", images if self._device.is_cuda else images.numpy())
        for number, own in enumerate(arguments):
            for name, values in own.items():
                self._dali.feed_input(f"{name}{number}", values)
        outputs = [from_dlpack(output.as_tensor()) for output in self._dali.run()]
        made = [self._converted(output).permute(0, 3, 1, 2) for output in outputs]
        self._device.synchronize()
        return made

    def _converted(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._dtype == torch.uint8:
            return pixels.clone()
        return torch.addcmul(self._shift, pixels, self._scale, out=torch.empty_like(pixels, dtype=self._dtype))


def _definition(views: list[View], on_gpu: bool) -> Any:
    from nvidia.dali import fn

    tiles = fn.external_source(name="tiles", device="gpu" if on_gpu else "cpu", layout="HWC", no_copy=True)
    outputs = []
    for number, view in enumerate(views):
        outputs.append(_define_view(tiles, number, view, on_gpu))
    return tuple(outputs)


def _define_view(tiles: Any, number: int, view: View, on_gpu: bool) -> Any:
    from nvidia.dali import fn, math as dali_math, types

    names = view.draw(1, view.size, np.random.default_rng(0))
    drawn = {name: fn.external_source(name=f"{name}{number}") for name in names}
    x = fn.resize(tiles, size=[view.size] * 2, roi_start=drawn["start"], roi_end=drawn["end"], minibatch_size=128)
    if view.rotate90:  # noqa: SIM102 (DALI traces the inner condition, which differs between tiles)
        if drawn["is_transposed"]:
            x = fn.transpose(x, perm=[1, 0, 2], transpose_layout=False)
    if view.hed:  # noqa: SIM102
        if drawn["is_restained"]:
            logarithms = fn.lookup_table(x, keys=list(range(1, 256)), values=np.log(np.arange(1, 256)).tolist())
            logarithms = fn.coord_transform(logarithms, M=drawn["stain_matrix"], T=drawn["stain_offset"])
            x = fn.cast(dali_math.exp(logarithms), dtype=types.UINT8)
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
