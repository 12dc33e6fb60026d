"""`embed` and `tile`: stream slides into run folders."""

import hashlib
import pickle
import re
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from ..cohorts.slide_list import SlideSource, list_slides
from ..core.errors import InputError
from ..core.threads import core_count
from ..runs.progress import JobProgress, WrittenRun
from ..runs.related import connect_runs
from ..runs.tile_lists import TableTileLists, TileLists, open_tile_lists
from ..runs.writer import cannot_write
from ..tiling.regions.regions import RegionSelector
from ..tiling.settings import TileSettings
from .estimates import DryRun
from .presets import resolve_encoder_settings, resolve_tile_settings
from .recorded import RecordedSlides
from .resume import ResumeState, compare_with_run, fingerprint_slides
from .settings import EmbedConfig, TileConfig, WorkerSettings
from .tracker import RunTracker
from .version_0_3 import old_ids
from .workers.messages import RunSpec, SlideTask, WorkerConfig
from .workers.supervisor import Supervisor, WorkerPool


def embed(config: EmbedConfig) -> WrittenRun | DryRun:
    encoders, tiles = config.encoders(), config.part(TileSettings)
    folders = _run_folders(Path(config.out), [each.encoder for each in encoders])
    specs = [
        RunSpec(
            folder,
            resolve_tile_settings(tiles, config.given, config.preset, config.coords_from, encoder),
            resolve_encoder_settings(encoder, config.preset),
        )
        for folder, encoder in zip(folders, encoders, strict=True)
    ]
    if not config.dry_run:
        return _fill_runs(config, specs)
    from .dry_run import estimate_job  # This imports PyTorch, which the supervisor does not need.

    listed, workers = list_slides(config.slides, RecordedSlides(folders)), _worker_settings(config, specs)
    return estimate_job(_shard(listed, *workers.shard_of), _worker_config(config, specs, listed), workers, config.quiet)


def tile(config: TileConfig) -> WrittenRun:
    tiles = resolve_tile_settings(config.part(TileSettings), config.given, config.preset, config.coords_from)
    return _fill_runs(config, [RunSpec(Path(config.out), tiles, images=config.image_format if config.images else None)])


def _run_folders(out: Path, encoders: list[str]) -> list[Path]:
    """With one encoder the run is `out`. With several, each has a folder in it."""
    if len(encoders) == 1:
        return [out]
    if (out / "run.json").exists():
        raise InputError(f"{out} is one encoder's run, and several need a folder of runs; choose another --out")
    names = [re.sub(r"[^\w.-]+", "-", Path(encoder).name).strip(".-") or "encoder" for encoder in encoders]
    counts = Counter(name.casefold() for name in names)
    if repeated := [name for name in names if counts[name.casefold()] > 1]:
        raise InputError(f"two encoders would share {out / repeated[0]}; give each once, or embed them separately")
    return [out / name for name in names]


def _fill_runs(config: EmbedConfig | TileConfig, specs: list[RunSpec]) -> WrittenRun:
    started, tiles, workers = time.perf_counter(), specs[0].tiles, _worker_settings(config, specs)
    recorded = RecordedSlides(folders := [spec.out for spec in specs])
    listed, regions = list_slides(config.slides, recorded), RegionSelector(tiles)
    tile_lists = None if config.coords_from is None else open_tile_lists(config.coords_from, tiles)
    worker_config = _worker_config(config, specs, listed)
    try:
        with ExitStack() as stack:
            progress = stack.enter_context(JobProgress(config.quiet))
            tracker = stack.enter_context(closing(RunTracker(specs, progress)))
            pool = stack.enter_context(closing(WorkerPool(worker_config, workers)))
            supervisor = stack.enter_context(closing(Supervisor(pool, tracker, workers.timeout)))
            if workers.workers != config.workers and callable(tiles.segmenter):
                progress.note(
                    "the job runs in this process, on one device; for more, give functions as FILE.py:FUNCTION"
                )
            _note_unused_rows(tile_lists, listed, progress)
            # The slides are fingerprinted while the first worker loads its model.
            own = _shard(listed, *workers.shard_of)
            states = fingerprint_slides(own, regions, tile_lists, workers.timeout, recorded)
            tracker.open(supervisor.wait_until_ready())
            connect_runs(folders, config.slides, config.keep, config.coords_from)
            by_run = [
                compare_with_run(states, each.run, tiles, config.redo, workers.timeout) for each in tracker.writers
            ]
            supervisor.process(_tasks(by_run, tracker))
    except OSError as error:
        raise cannot_write(specs[0].out, error) from error
    for counts in tracker.counts:
        counts.seconds = time.perf_counter() - started
    return WrittenRun({spec.out: counts for spec, counts in zip(specs, tracker.counts, strict=True)})


def _worker_settings(config: EmbedConfig | TileConfig, specs: list[RunSpec]) -> WorkerSettings:
    """A job runs in the calling process if it was given an object that a worker cannot receive."""
    core_count()  # This refuses a bad TILESTREAM_CORES once, and not in every worker.
    workers, has_module = (
        config.part(WorkerSettings),
        any(spec.model and spec.model.module is not None for spec in specs),
    )
    if not workers.workers or (not has_module and _is_importable(config.segmenter)):
        return workers
    if workers.ray:
        raise InputError(
            f"--ray cannot send this {'encoder' if has_module else 'segmenter'}; give it as FILE.py:FUNCTION"
        )
    return replace(workers, workers=0)


def _is_importable(value: object) -> bool:
    """Whether a worker can rebuild the value. It cannot import the caller's script or notebook, which is `__main__`."""
    try:
        return b"__main__" not in pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _worker_config(config: EmbedConfig | TileConfig, specs: list[RunSpec], listed: list[SlideSource]) -> WorkerConfig:
    redone = frozenset(name for each in listed for name in (each.id, *old_ids(each))) if config.redo else None
    return WorkerConfig(
        specs, config.coords_from, str(config.device), config.batch_size, redone=redone, min_focus=config.min_focus
    )


def _tasks(by_run: list[list[ResumeState]], tracker: RunTracker) -> list[SlideTask]:
    """Return a task for each slide that at least one run needs."""
    tasks = []
    for number, states in enumerate(zip(*by_run, strict=True)):
        needed = {run_index: state for run_index, state in enumerate(states) if tracker.admit(run_index, state)}
        if needed:
            tasks.append(SlideTask(number, states[0].source, needed))
    return tasks


def _note_unused_rows(tile_lists: TileLists | None, sources: list[SlideSource], progress: JobProgress) -> None:
    unused = tile_lists.unused(source.id for source in sources) if isinstance(tile_lists, TableTileLists) else []
    if unused:
        progress.note(f"the table of tiles lists slides that were not given ({len(unused):,}): {', '.join(unused[:8])}")


def _shard(sources: list[SlideSource], shard: int, shards: int) -> list[SlideSource]:
    """Choose by a hash of the id, so that shards agree even if their lists of slides differ."""
    return [
        each
        for each in sources
        if int(hashlib.sha256(each.id.casefold().encode(errors="replace")).hexdigest(), 16) % shards == shard
    ]
