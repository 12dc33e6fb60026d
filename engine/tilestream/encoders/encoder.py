"""The encoder that `embed` runs. It chooses the precision and batch size, and checks that lower precision is safe.

The authors of the large ViTs run them under autocast, which keeps the weights and the residual stream in float32.
A model that is wholly in float16, or partly in fp8, is faster, but it can overflow or lose precision. So such a model
is kept beside a reference copy under autocast, which it is compared with and can fall back to.
"""

import copy
import statistics
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from ..core.devices import Device, Download
from ..core.errors import InputError, one_line
from ..runs.probe import probe_images, summarise_output
from . import fp8
from .checkpoint import find_checkpoint
from .inference import InferenceModel
from .settings import EncoderSettings
from .sources import load_model
from .tile_encoder import TileEncoder
from .weights import weights_hash

_CPU_BATCH, _LARGEST_GPU_BATCH, _LARGEST_TRANSFORMER_BATCH = 4, 512, 256
_GPU_BYTES_PER_INPUT_PIXEL = 1000
_COMPARED_TILES = 64
_LOWEST_FLOAT16_COSINE, _LOWEST_MEAN_FP8_COSINE = 0.999, 0.99
_MODEL_ERRORS = AssertionError, RuntimeError, TypeError, ValueError


class Encoder:
    def __init__(self, settings: EncoderSettings, device: Device, pretrained: bool = True) -> None:
        """Without `pretrained` the weights are random, which is enough to measure the speed."""
        is_fp8 = settings.precision == "fp8"
        if is_fp8:
            fp8.require_support(device)
        self.device, self.checkpoint = device, find_checkpoint(settings)
        loaded = load_model(settings, self.checkpoint, pretrained)
        self._origin = {"weights_sha256": weights_hash(loaded.model.eval())} | loaded.origin
        model = TileEncoder(loaded, settings, self.checkpoint)
        self.name, self.pooling, self.preprocessing = model.name, model.pooling, model.preprocessing

        automatic = device.automatic_precision(loaded.preferred_precision)
        self.precision = automatic if settings.precision == "auto" else settings.precision
        self._arithmetic = automatic if is_fp8 else self.precision
        is_half = self._arithmetic in loaded.precisions_without_autocast
        try:
            fast_copy = copy.deepcopy(model) if is_half or is_fp8 else None
            self._model = self._reference = InferenceModel(model, device, self._arithmetic, autocast=True)
            if fast_copy is not None:
                self._model = InferenceModel(fast_copy, device, self._arithmetic, autocast=not is_half)
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error

        self.cosines: list[float] = []
        """The cosine similarity of each compared tile's features with those of the reference."""
        # Autocast would run all of a ResNet in half precision too, so only a transformer gains by falling back.
        self._can_fall_back = is_half and bool(self._model.blocks)
        self._is_comparing = self._can_fall_back or is_fp8
        self._needs_fp8_layers = is_fp8
        self._compiles = device.choose(gpu=not settings.no_compile, cpu=False)
        self._largest_batch: int | None = None
        self._has_run = False
        if self._can_fall_back:
            self._model.use_faster_layers()
        if self._compiles:
            self._model.compile()

    def describe(self, tile_size: int | None = None) -> dict[str, Any]:
        """Return everything that determines the features, except the precision, and what is known of their origin.

        The `probe` is computed at the size that the model is given, so a model that does not resize its tiles has one
        only with `tile_size`. Compare two probes with `probe.same_output`.
        """
        description = {"name": self.name, "pooling": self.pooling} | asdict(self.preprocessing) | self._origin
        if not self.preprocessing.crop:
            del description["crop"]
        size = self.preprocessing.size or tile_size
        if size and (probe := self._probe(size)):
            description["probe"] = probe
        return description

    def batch_size(self, tile_size: int) -> int:
        """Return a size that fits the CPU's cache, or a power of two that leaves most of the GPU's memory free."""
        tile_bytes = _GPU_BYTES_PER_INPUT_PIXEL * (self.preprocessing.size or tile_size) ** 2
        fits = max(1, self.device.free_bytes() // tile_bytes)
        largest = _LARGEST_TRANSFORMER_BATCH if self._model.blocks else _LARGEST_GPU_BATCH
        return self.device.choose(gpu=min(largest, 1 << (fits.bit_length() - 1)), cpu=_CPU_BATCH)

    def __call__(self, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """Return float16 features [N, width] for uint8 tiles [N, H, W, 3].

        With `pad_to`, the model sees batches of that one size, so a tile's features do not depend on where a job
        resumed. Only then does a GPU run compiled blocks. The CPU pads only small batches.
        """
        return self.submit(images, pad_to)()

    def submit(self, images: torch.Tensor, pad_to: int = 0) -> Callable[[], torch.Tensor]:
        """Queue a batch on the device, and return a function that gives its features.

        If the model can overflow, that function waits for this batch. Submit the next batch before calling it, so
        that the GPU is not idle meanwhile.
        """
        images = self.device.upload(images)
        model, features = self._model, self._embed(images, pad_to)
        if self._is_comparing and images.any():  # Black images are only used to warm up.
            self._compare_with_reference(images, features)
        is_finite = Download(features.isfinite().all()) if self._can_fall_back else None

        def checked_features() -> torch.Tensor:
            if is_finite is not None and self._can_fall_back and not is_finite.result():
                self._fall_back("it overflows when it is wholly in float16")
            return features if model is self._model else self._embed(images, pad_to)

        return checked_features

    def _embed(self, images: torch.Tensor, pad_to: int) -> torch.Tensor:
        pad_to = self.device.choose(gpu=pad_to, cpu=pad_to if pad_to <= _CPU_BATCH else 0)
        try:
            if self._needs_fp8_layers:
                self._convert_to_fp8(images.shape[1])
            features = self._run_within_memory(self._model, images, pad_to)
        except _MODEL_ERRORS as error:
            if self._has_run or isinstance(error, InputError):
                raise
            cause = f"{self.name} cannot embed {images.shape[1]} px tiles ({one_line(error)})"
            raise InputError(f"{cause}; check the model, --size, --input-size and --pooling") from error
        self._has_run = True
        return features

    def _compare_with_reference(self, images: torch.Tensor, features: torch.Tensor) -> None:
        if self._can_fall_back and not features.isfinite().all():
            return  # The check for an overflow follows.
        expected = self._run_within_memory(self._reference, images[:_COMPARED_TILES]).float()
        cosines = torch.cosine_similarity(features[:_COMPARED_TILES].float(), expected).tolist()
        self.cosines += cosines
        if self.precision == "fp8":
            mean = statistics.fmean(self.cosines)
            if not mean >= _LOWEST_MEAN_FP8_COSINE:
                raise InputError(
                    f"fp8 is not precise enough for {self.name}: the features of the first {len(self.cosines)} tiles "
                    f"have a mean cosine of {mean:.4f} with those in half precision, "
                    f"which is below {_LOWEST_MEAN_FP8_COSINE}; leave out --precision"
                )
        elif min(cosines) < _LOWEST_FLOAT16_COSINE:
            self._fall_back(
                f"a tile's features in float16 have a cosine of {min(cosines):.4f} with those under autocast, "
                f"which is below {_LOWEST_FLOAT16_COSINE}"
            )
        if len(self.cosines) >= _COMPARED_TILES:
            self._is_comparing = False

    def _fall_back(self, reason: str) -> None:
        warnings.warn(f"{self.name} now runs under autocast, which is slower, because {reason}", stacklevel=1)
        self._model = self._reference
        self._can_fall_back = self._is_comparing = False
        if self._compiles:
            self._model.compile()

    def _probe(self, size: int) -> str | None:
        """Return None if the model rejects the images. It will then reject real tiles too, which reports the cause."""
        images = torch.from_numpy(probe_images(size)).to(self.device.memory)
        try:
            return summarise_output(self._reference.without_autocast(images).float().cpu().numpy())
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        except _MODEL_ERRORS:
            return None

    def _run_within_memory(self, model: InferenceModel, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """Whenever memory runs out, halve the batch size for the rest of the job."""
        while True:
            size = pad_to or max(1, len(images))
            size = min(size, self._largest_batch or size)
            try:
                return torch.cat([model(part, size if pad_to else 0) for part in images.split(size)])
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise self._too_large() from error
                self._largest_batch = (size + 1) // 2
            # Until here the traceback kept the failed pass in memory. The decoders' streams cannot use our cache.
            self.device.release_cached_memory()

    def _convert_to_fp8(self, size: int) -> None:
        tiles = fp8.calibration_tiles(size).to(self.device.memory)
        try:
            fp8.convert(self._model.blocks, lambda: self._model(tiles), getattr(torch, self._arithmetic))
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        self._needs_fp8_layers = False

    def _too_large(self) -> InputError:
        return InputError(
            f"{self.name} does not fit in the free memory of {self.device.memory}; free some, or use another device"
        )
