"""Caches the plans for random access on disk. They are memory-mapped, so the ranks on one machine share them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Arrays
from ..core.atomic_writes import replace_file
from ..core.errors import InputError, SlideError, one_line
from ..core.locks import locked
from ..slides.decoding.layer import Layer
from ..slides.files import companions, real_name
from ..slides.reader import Level, to_level
from ..slides.slide import Slide
from ..slides.tile_index import TileIndex
from ..storage.indexed_file import CHANGED, IndexedFile
from ..storage.urls import locate
from ..tiling.grid import Geometry
from ..tiling.jitter import jitter_bounds
from .plan import ListedTiles, SlideJob, StreamConfig, start_job
from .slide_report import SlideReport
from .windows import CropSpec

# Increase it whenever a change to planning alters the plans.
_FORMAT = 5
# Slides with no tile index are read through a library, which holds a file and a cache for each.
_OPEN_SLIDES = 32


@dataclass(frozen=True)
class SamplingPlan:
    """One slide at one pixel size."""

    crop_spec: CropSpec
    geometry: Geometry
    tiles: NDArray[np.int32]
    """[N, 3] x and y in the level's pixels, and the tile's `jitter_bounds`."""
    background: list[float]


class PlanCache:
    def __init__(self, folder: Path, config: StreamConfig) -> None:
        self._folder, self._config = folder, config
        settings = config.settings
        self._open = lru_cache(_OPEN_SLIDES)(
            lambda source: source.open(settings.slide_mpp, settings.reader, settings.icc)
        )
        shared = vars(settings) | settings.stored() | {"stain_target": asdict(config.target), "mpp": None}
        key = [_FORMAT, version("tilestream"), config.detector.cache_key, shared]
        self._shared_key = json.dumps(key, sort_keys=True, default=str)

    def plan(self, source: SlideSource, mpp: float) -> tuple[SlideReport, SamplingPlan | None]:
        """Load or make a slide's plan. A failure is not cached, because it may be a short outage of the storage."""
        try:
            # The plans of a segmenter object could never be found again: its code does not identify its weights.
            path = None if callable(self._config.settings.segmenter) else self._path(source, mpp)
        except (OSError, SlideError):
            path = None
        stored = _load(path) if path else None
        if not stored:
            config = replace(self._config, settings=replace(self._config.settings, mpp=mpp))
            job = start_job(0, source, config)
            if job.plan is None:
                return job.report, None
            stored = _flatten(job, config)
            if path:
                self._store(path, *stored)
                stored = _load(path) or stored
        return _restore(*stored, partial(self._reopen, source), self._config.device.kernels)

    def _path(self, source: SlideSource, mpp: float) -> Path:
        stats = [file.stat() for file in (source.path, *companions(source.path))]
        lists = self._config.tiles_of
        listed = lists.fingerprint(source.id) if isinstance(lists, ListedTiles) else ""
        own = [
            [str(source.path.absolute()), real_name(source.path), source.mpp, source.opened_with, source.clash],
            source.scene,
            [(stat.st_size, stat.st_mtime_ns) for stat in stats],
            [float(mpp), self._config.regions.fingerprint(source.id) + listed],
        ]
        return self._folder / f"{hashlib.sha256((self._shared_key + json.dumps(own)).encode()).hexdigest()[:32]}.plan"

    def _store(self, path: Path, metadata: dict[str, Any], arrays: Arrays) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Another machine may have mapped this plan meanwhile. On NFS, replacing the file would crash it.
            with locked(path.with_suffix(".lock")):
                if not _load(path):
                    replace_file(path, save(arrays, {"plan": json.dumps(metadata)}))
        except OSError as error:
            raise InputError(
                f"cannot store plans in {self._folder} ({one_line(error)}); free some space, or choose another --plan-cache"
            ) from error

    def _reopen(self, source: SlideSource, number: int, level: Level) -> Slide:
        slide = self._open(source)
        if slide.levels[number : number + 1] != (level,):
            raise SlideError(CHANGED)
        return slide


def _flatten(job: SlideJob, config: StreamConfig) -> tuple[dict[str, Any], Arrays]:
    """Turn a plan into the JSON values and arrays that are stored."""
    assert job.plan
    plan, report = job.plan, job.report
    # A batch keeps its shape only if background is known before decoding, so the mask alone decides.
    selection = plan.selection.subset(plan.selection.covered >= 1 - config.settings.background_limit)
    geometry, layer = selection.geometry, plan.cutting.layer
    positions = to_level(selection.coords, geometry.downsample)
    is_solid = selection.covered >= min(0.5, 4 * (1 - config.settings.background_limit))
    arrays: Arrays = {
        "tiles": np.column_stack([positions, jitter_bounds(positions, geometry.stride, is_solid)]).astype(np.int32)
    }
    report.tiles = len(positions)
    job.close()
    metadata: dict[str, Any] = {
        "report": asdict(report),
        "geometry": asdict(geometry),
        "level": asdict(layer.level),
        "cutoff": plan.background_cutoff,
        "background": plan.background[0].tolist(),
        "focus_step": plan.cutting.focus_step,
        "decoders": {kind: plan.slide.decoder(geometry.level, kind == "gpu") for kind in ("cpu", "gpu")},
    }
    if plan.transform is not None:
        arrays["transform"] = plan.transform
    if (index := layer.index) and len(positions):
        arrays |= {"places": index.places, "tables": np.frombuffer(index.tables, np.uint8)}
        metadata["index"] = {"codec": index.codec, "is_ycbcr": bool(index.is_ycbcr), "path": str(index.file.path)}
        metadata["index"] |= {"size": index.file.size, "modified_ns": index.file.modified_ns}
    return metadata, arrays


def _load(path: Path) -> tuple[dict[str, Any], Arrays] | None:
    try:
        # PyTorch's tensors are views of a mapping that holds no file open. NumPy's would be copies.
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["plan"]), {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError):
        return None


def _restore(
    metadata: dict[str, Any], arrays: Arrays, reopen: Callable[[int, Level], Slide], on_gpu: bool
) -> tuple[SlideReport, SamplingPlan | None]:
    report = SlideReport(**metadata["report"] | {"decoder": metadata["decoders"]["gpu" if on_gpu else "cpu"]})
    if not report.tiles:
        return report, None
    geometry, level, index = Geometry(**metadata["geometry"]), Level(**metadata["level"]), None
    if stored := metadata.get("index"):
        file = IndexedFile(locate(stored["path"]), stored["size"], stored["modified_ns"])
        index = TileIndex(file, stored["codec"], arrays["places"], arrays["tables"].tobytes(), stored["is_ycbcr"])
    layer = Layer(geometry.level, level, index, partial(reopen, geometry.level, level))
    spec = CropSpec(layer, geometry.span, tuple(metadata["cutoff"]), arrays.get("transform"), metadata["focus_step"])
    return report, SamplingPlan(spec, geometry, arrays["tiles"], metadata["background"])
