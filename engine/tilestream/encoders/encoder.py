"""An encoder: uint8 tiles in, one row of features a tile out."""

import copy
import warnings
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from ..core.devices import Device
from ..core.errors import InputError, one_line
from ..runs.probe import probe_images, summarise_output
from . import fp8
from .catalogue import RESNET50, find_named
from .checkpoint import find_checkpoint
from .forward import Forward
from .fused import finish_class_token_only, fuse_gelu, multiply_patches
from .half_precision import CHECKED_TILES, HalfCheck, automatic_precision
from .network import Pooled
from .resnet import ResNetToStage3
from .settings import EncoderSettings
from .sources import load_network
from .weights import weights_hash

_CPU_BATCH, _LARGEST_GPU_BATCH, _LARGEST_TRANSFORMER_BATCH = 4, 512, 256
_GPU_BYTES_PER_INPUT_PIXEL = 1000
_PROBE_SIZE = 256
_MODEL_ERRORS = AssertionError, RuntimeError, TypeError, ValueError


class Encoder:
    def __init__(self, settings: EncoderSettings, device: Device, pretrained: bool = True) -> None:
        """Without `pretrained` the weights are random, which is enough to time it."""
        is_fp8 = settings.precision == "fp8"
        if is_fp8:
            fp8.require_support(device)
        self.device, self.checkpoint = device, find_checkpoint(settings)
        network = load_network(settings, self.checkpoint, pretrained)
        self.name, self.pooling = network.name, network.choose_pooling(settings)
        self.preprocessing = network.preprocessing.overridden(settings)
        self._facts = {"weights_sha256": weights_hash(network.model.eval())} | network.facts
        automatic = automatic_precision(network.half, device)
        self.precision = automatic if settings.precision == "auto" else settings.precision
        self.fp8_check: fp8.Check | None = None
        self._half_check: HalfCheck | None = None
        self._probe: str | None = None
        self._largest_batch: int | None = None
        self._has_run, self._compiles = False, device.is_cuda and not settings.no_compile

        arithmetic = automatic if is_fp8 else self.precision
        dtype, is_stored_in_half = getattr(torch, arithmetic), arithmetic in network.stored_in
        is_resnet50 = not self.checkpoint and find_named(settings) is RESNET50
        model = ResNetToStage3(network.model) if is_resnet50 else Pooled(network, self.pooling)
        try:
            fast_model = copy.deepcopy(model) if is_stored_in_half or is_fp8 else None
            self._forward = autocast = Forward(model, self.preprocessing, device, dtype, torch.float32)
            if fast_model is not None:
                self._probe = self._run_probe(_PROBE_SIZE)  # now, while the float32 weights are at hand
                stored = dtype if is_stored_in_half else torch.float32
                self._forward = Forward(fast_model, self.preprocessing, device, dtype, stored)
            if is_fp8:
                self._convert_to_fp8(autocast, dtype)
            elif is_stored_in_half and not is_resnet50:
                self._half_check = HalfCheck(autocast)
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        if device.is_cuda and is_stored_in_half and not is_resnet50:
            self._take_shortcuts()
        if self._compiles:
            self._forward.compile()

    def describe(self, tile_size: int = _PROBE_SIZE) -> dict[str, Any]:
        """Everything that decides its features, except precision, and what is known of its origin.

        Compare the `probe` values with `probe.same_output`. Pass the run's `tile_size`: a user's own model may
        accept no other size, and then has no `probe` without it.
        """
        preprocessing = {name: value for name, value in asdict(self.preprocessing).items() if value or name != "crop"}
        description = {"name": self.name, "pooling": self.pooling} | preprocessing | self._facts
        self._probe = self._probe or self._run_probe(_PROBE_SIZE) or self._run_probe(tile_size)
        return description | ({"probe": self._probe} if self._probe else {})

    def batch_size(self, tile_size: int) -> int:
        """Small enough for the CPU's cache, or a power of two that leaves most of the GPU's memory free."""
        if not self.device.is_cuda:
            return _CPU_BATCH
        memory = self.device.usable_bytes() - torch.cuda.memory_allocated(self.device.memory)
        fits = max(1, memory // (_GPU_BYTES_PER_INPUT_PIXEL * (self.preprocessing.size or tile_size) ** 2))
        largest = _LARGEST_TRANSFORMER_BATCH if self._forward.blocks else _LARGEST_GPU_BATCH
        return min(largest, 1 << (fits.bit_length() - 1))

    def __call__(self, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """float16 [N, width] for uint8 [N, H, W, 3].

        With `pad_to`, the model sees batches of that one size, so a tile's features do not depend on where a job
        resumed. Only then does a GPU run compiled blocks. The CPU pads only small batches.
        """
        try:
            features = self._in_parts(
                self._forward, images, pad_to if self.device.is_cuda or pad_to <= _CPU_BATCH else 0
            )
        except _MODEL_ERRORS as error:
            if self._has_run or isinstance(error, InputError):
                raise
            cause = f"{self.name} cannot embed {images.shape[1]} px tiles ({one_line(error)})"
            raise InputError(f"{cause}; check the model, --size and --pooling") from error
        self._has_run = True
        if self.fp8_check:
            self.fp8_check.add(images, features)
        if self._half_check and images.any():  # black images only warm up
            return self._check_half_precision(self._half_check, images, features, pad_to)
        return features

    def _check_half_precision(
        self, check: HalfCheck, images: torch.Tensor, features: torch.Tensor, pad_to: int
    ) -> torch.Tensor:
        """Return `features` if they agree with autocast. Otherwise use autocast for this batch and all later ones."""
        fault = check.find_fault(features, self._in_parts(check.autocast, images[:CHECKED_TILES]))
        if fault or check.is_complete:
            self._half_check = None
        if not fault:
            return features
        warnings.warn(f"{self.name} now runs under autocast, which is slower, because {fault}", stacklevel=1)
        self._forward = check.autocast
        if self._compiles:
            self._forward.compile()
        return self(images, pad_to)

    def _run_probe(self, tile_size: int) -> str | None:
        """None if the model rejects the images. If it rejects real tiles too, `__call__` reports why."""
        images = torch.from_numpy(probe_images(self.preprocessing.size or tile_size)).to(self.device.memory)
        try:
            return summarise_output(self._forward.without_autocast(images).float().cpu().numpy())
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        except _MODEL_ERRORS:
            return None

    def _in_parts(self, forward: Forward, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """Halves the batch, for good, whenever memory runs out."""
        while True:
            size = pad_to or max(1, len(images))
            size = min(size, self._largest_batch or size)
            try:
                return torch.cat([forward(part, size if pad_to else 0) for part in images.split(size)])
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise self._too_large() from error
                self._largest_batch = (size + 1) // 2
            # Only here has the traceback let go of the failed pass. The decoders' streams cannot use our cached blocks.
            torch.cuda.empty_cache()

    def _take_shortcuts(self) -> None:
        multiply_patches(self._forward.model)
        if self.precision != "fp8":  # where GELU shares a kernel with the next cast
            fuse_gelu(self._forward.blocks)
        if self.pooling == "cls":
            finish_class_token_only(self._forward.blocks)

    def _convert_to_fp8(self, reference: Forward, dtype: torch.dtype) -> None:
        self.fp8_check = fp8.Check(self.name, partial(self._in_parts, reference))
        tiles = fp8.probe_tiles(self.preprocessing.size or _PROBE_SIZE).to(self.device.memory)
        fp8.convert(self._forward.blocks, lambda: self._forward(tiles), dtype)

    def _too_large(self) -> InputError:
        return InputError(
            f"{self.name} does not fit the free memory of {self.device.memory}; free some, or use another"
        )
