"""Caches plans on disk. Those for random access are memory-mapped, so the ranks on one machine share them."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Arrays
from ..core.atomic_writes import remove_abandoned, replace_file
from ..core.errors import InputError, SlideError, one_line
from ..core.locks import locked
from ..slides.decoding.cpu import Layer
from ..slides.files import companions, main_file, real_name
from ..slides.fingerprint import Fingerprint
from ..slides.formats.ome_zarr.store import is_store
from ..slides.reader import Level, TileIndex, to_level
from ..slides.slide import Slide
from ..storage.errors import CHANGED
from ..storage.indexed_file import IndexedFile
from ..storage.urls import Location, Url, locate
from ..tiling.grid import Geometry, jitter_bounds
from ..tiling.selection import TileSelection
from .plan import ListedTiles, SlideJob, SlidePlan, StreamConfig, start_job, stored_stain_fit
from .settings import CacheSettings
from .slide_report import SlideReport
from .windows import CropSpec

# Increase it whenever a change to planning alters the plans.
_FORMAT = 6
# Slides with no tile index are read through a library, which holds a file and a cache for each.
_OPEN_SLIDES = 32
# The limits of the default folder. A sampler's plans have no limit of size, because a running job keeps them mapped.
_MAX_GRID_BYTES, _MAX_UNUSED_DAYS = 2 * 10**9, 90


@dataclass(frozen=True)
class SamplingPlan:
    """One slide at one pixel size."""

    crop_spec: CropSpec
    geometry: Geometry
    tiles: NDArray[np.int32]
    """[N, 3] x and y in the level's pixels, and the tile's `jitter_bounds`."""
    background: list[float]


class PlanCache:
    def __init__(self, cache: CacheSettings, config: StreamConfig) -> None:
        self._config, self._is_default_folder, self._can_store = config, not cache.plan_cache, True
        self._folder: Path | None = None
        with suppress(RuntimeError):  # A user in a container may have no home folder.
            self._folder = cache.plan_folder
        settings = config.settings
        self._open = lru_cache(_OPEN_SLIDES)(
            lambda source: source.open(settings.slide_mpp, settings.reader, settings.icc)
        )
        shared = vars(settings) | settings.stored() | {"stain_target": asdict(config.target), "mpp": None}
        key = [_FORMAT, version("tilestream"), config.detector.cache_key, shared]
        self._shared_key = json.dumps(key, sort_keys=True, default=str)

    def plan(self, source: SlideSource, mpp: float) -> tuple[SlideReport, SamplingPlan | None]:
        """Load or make a slide's plan. A failure is not cached, because it may be a short outage of the storage."""
        path = self._path(source, mpp, ".plan")
        stored = _load(path) if path else None
        if not stored:
            config = replace(self._config, settings=replace(self._config.settings, mpp=mpp))
            job = start_job(0, source, config)
            if job.plan is None:
                return job.report, None
            stored = _flatten(job, config)
            if path and path == self._path(source, mpp, ".plan"):  # No file was edited during planning.
                self._store(path, *stored)
                stored = _load(path) or stored
        return _restore(*stored, source.path, partial(self._reopen, source), self._config.device.kernels)

    def grid_job(self, index: int, source: SlideSource) -> SlideJob:
        """Like `start_job`, but a slide that was planned before is only opened."""
        settings = self._config.settings
        path = None if self._config.draws_masks else self._path(source, settings.mpp, ".grid")
        if path and (stored := _load(path)):
            with suppress(SlideError, MemoryError):  # Planning the slide again reports the cause.
                slide = source.open(settings.slide_mpp, settings.reader, settings.icc)
                return _restore_grid(index, slide, *stored, self._config.device.kernels)
        job = start_job(index, source, self._config)
        if path and job.plan and path == self._path(source, settings.mpp, ".grid"):
            self._store(path, *_flatten_grid(job, job.plan))
        return job

    def _path(self, source: SlideSource, mpp: float, suffix: str) -> Path | None:
        """Where the plan is stored, or None if nothing identifies it."""
        lists = self._config.tiles_of
        if not self._folder:
            return None
        # The code of a function or object does not identify its weights or its data.
        if callable(self._config.settings.segmenter) or (lists and not isinstance(lists, ListedTiles)):
            return None
        try:
            stats = [file.stat() for file in (main_file(source.path), *companions(source.path))]
            listed = lists.fingerprint(source.id) if isinstance(lists, ListedTiles) else ""
            fit = stored_stain_fit(self._config, source.id)
            # The date of a folder, such as an OME-Zarr, does not change when a file in it is rewritten.
            is_folder = source.path.is_dir() if isinstance(source.path, Path) else is_store(source.path)
            # An HTTP server may state no version at all.
            content = "" if all(stat.st_mtime_ns for stat in stats) else Fingerprint.of(source.path).content
            own = [
                [Fingerprint.of(source.path).series if is_folder else "", self._config.regions.file_names(source.id)],
                [str(source.path.absolute()), real_name(source.path), source.mpp, source.opened_with, source.refusal],
                [source.scene, fit and [array.tolist() for array in vars(fit).values()]],
                [(stat.st_size, stat.st_mtime_ns or content) for stat in stats],
                [float(mpp), self._config.regions.fingerprint(source.id) + listed],
            ]
        except (OSError, SlideError):
            return None
        return self._folder / (hashlib.sha256((self._shared_key + json.dumps(own)).encode()).hexdigest()[:32] + suffix)

    def _store(self, path: Path, metadata: dict[str, Any], arrays: Arrays) -> None:
        """If the folder is full or read-only, the job continues with its plans in memory."""
        if not self._can_store:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_default_folder:
                _remove_old_plans_once(path.parent)
            # Another machine may have mapped this plan meanwhile. On NFS, replacing the file would crash it.
            with locked(path.with_suffix(".lock")):
                if not _load(path):
                    replace_file(path, save(arrays, {"plan": json.dumps(metadata)}))
        except OSError as error:
            if isinstance(error, FileExistsError | NotADirectoryError) and not self._is_default_folder:
                raise InputError(
                    f"cannot store plans in {path.parent}, because a file is in its place; choose another --plan-cache"
                ) from error
            self._can_store = False
            _warn_once(path.parent, error.strerror or one_line(error))

    def _reopen(self, source: SlideSource, number: int, level: Level) -> Slide:
        slide = self._open(source)
        if slide.levels[number : number + 1] != (level,):
            raise SlideError(CHANGED)
        return slide


@cache
def _warn_once(folder: Path, cause: str) -> None:
    logging.getLogger("tilestream").warning(
        "warning: cannot store plans in %s (%s), so the slides will be planned again next time; "
        "free some space, or set XDG_CACHE_HOME or the plan cache to another folder",
        folder,
        cause,
    )


@cache
def _remove_old_plans_once(folder: Path) -> None:
    """Remove the plans that have long been unused, and the least recently used grid plans beyond their limit."""
    with suppress(OSError):
        remove_abandoned(folder)
    found = []
    for path in (*folder.glob("*.plan"), *folder.glob("*.grid")):
        with suppress(OSError):
            found.append((path.stat(), path))
    grid_bytes, oldest = 0, time.time() - _MAX_UNUSED_DAYS * 24 * 3600
    for stat, path in sorted(found, key=lambda each: -each[0].st_mtime):
        is_grid = path.suffix == ".grid"
        grid_bytes += stat.st_size * is_grid
        if stat.st_mtime < oldest or (is_grid and grid_bytes > _MAX_GRID_BYTES):
            with suppress(OSError):
                path.unlink()


def _flatten(job: SlideJob, config: StreamConfig) -> tuple[dict[str, Any], Arrays]:
    """Turn a plan into the JSON values and arrays that are stored."""
    assert job.plan
    plan, report = job.plan, job.report
    # A batch keeps its shape only if background is known before decoding, so the mask alone decides.
    selection = plan.selection.subset(plan.selection.covered >= 1 - config.settings.background_limit)
    geometry, layer = selection.geometry, plan.crop_spec.layer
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
        "focus_step": plan.crop_spec.focus_step,
        "decoders": {kind: plan.slide.decoder(geometry.level, kind == "gpu") for kind in ("cpu", "gpu")},
    }
    if plan.transform is not None:
        arrays["transform"] = plan.transform
    if (index := layer.index) and len(positions):
        arrays |= {"places": index.places, "tables": np.frombuffer(index.tables, np.uint8)}
        metadata["index"] = {"codec": index.codec, "is_ycbcr": bool(index.is_ycbcr), "path": str(index.file.path)}
        metadata["index"] |= {"size": index.file.size, "modified_ns": index.file.modified_ns}
    return metadata, arrays


def _flatten_grid(job: SlideJob, plan: SlidePlan) -> tuple[dict[str, Any], Arrays]:
    selection = plan.selection
    metadata = {
        "report": asdict(job.report),
        "emptied_by": job.emptied_by,
        "geometry": asdict(selection.geometry),
        "counts": {"grid_tiles": int(selection.grid_tiles), "unselected_tiles": selection.unselected_tiles},
        "cutoff": plan.background_cutoff,
    }
    arrays: Arrays = {"coords": selection.coords, "limits": selection.background_limit, "background": plan.background}
    if plan.transform is not None:
        arrays["transform"] = plan.transform
    return metadata, {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _restore_grid(index: int, slide: Slide, metadata: dict[str, Any], arrays: Arrays, on_gpu: bool) -> SlideJob:
    geometry, report = Geometry(**metadata["geometry"]), SlideReport(**metadata["report"])
    slide.layer(geometry.level)  # Index the level now, so that an error fails only this slide.
    report.decoder, report.bounds = slide.decoder(geometry.level, on_gpu), slide.reader.header.bounds
    # These are copied, so that another job may remove the file.
    arrays = {name: array.copy() for name, array in arrays.items()}
    # Only planning reads the tiles' coverage, so it is not stored.
    unknown = np.full(len(arrays["coords"]), np.nan)
    selection = TileSelection(
        geometry,
        coords=arrays["coords"],
        covered=unknown,
        stained=unknown,
        background_limit=arrays["limits"],
        **metadata["counts"],
    )
    plan = SlidePlan(slide, selection, arrays["background"], tuple(metadata["cutoff"]), arrays.get("transform"))
    return SlideJob(index, report, plan, emptied_by=metadata["emptied_by"])


def _load(path: Path) -> tuple[dict[str, Any], Arrays] | None:
    with suppress(OSError):
        if time.time() - path.stat().st_mtime > 24 * 3600:
            os.utime(path)  # Its date says when it was last used.
    try:
        # PyTorch's tensors are views of a mapping that holds no file open. NumPy's would be copies.
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["plan"]), {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValueError):
        return None


def _restore(
    metadata: dict[str, Any], arrays: Arrays, given: Location, reopen: Callable[[int, Level], Slide], on_gpu: bool
) -> tuple[SlideReport, SamplingPlan | None]:
    report = SlideReport(**metadata["report"] | {"decoder": metadata["decoders"]["gpu" if on_gpu else "cpu"]})
    if not report.tiles:
        return report, None
    geometry, level, index = Geometry(**metadata["geometry"]), Level(**metadata["level"]), None
    if stored := metadata.get("index"):
        if isinstance(path := locate(stored["path"]), Url) and isinstance(given, Url):
            path = path.with_secrets_of(given)
        file = IndexedFile(path, stored["size"], stored["modified_ns"])
        index = TileIndex(file, stored["codec"], arrays["places"], arrays["tables"].tobytes(), stored["is_ycbcr"])
    layer = Layer(geometry.level, level, index, partial(reopen, geometry.level, level))
    spec = CropSpec(layer, geometry.span, tuple(metadata["cutoff"]), arrays.get("transform"), metadata["focus_step"])
    return report, SamplingPlan(spec, geometry, arrays["tiles"], metadata["background"])
