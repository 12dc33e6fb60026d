"""`embed --dry-run`: reads every header, plans and times a sample of slides, and scales that up to the cohort."""

import shutil
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Indices
from ..core.devices import gpu_count, resolve_device
from ..core.errors import SlideError, one_line
from ..core.prefetch import prefetch
from ..encoders.encoder import Encoder
from ..runs.compatibility import RequestedRun
from ..runs.progress import plain_console
from ..runs.run import Run
from ..runs.store import bytes_per_tile
from ..runs.tile_lists import open_tile_lists
from ..slides.files import main_file
from ..stream.batches import Batch, batches
from ..stream.chunks import render_chunks
from ..stream.plan import SlideJob, StreamConfig, planner_threads, start_job
from ..stream.slide_report import SlideReport
from ..tiling.grid import choose_geometry, grid_positions
from .estimates import DryRun, RunEstimate
from .resume import ResumeState, compare_with_run, fingerprint_slides
from .settings import WorkerSettings
from .stream_config import PreparedRun, make_stream_config, prepare_run
from .timeouts import map_with_timeout
from .workers.messages import RunSpec, WorkerConfig

_SAMPLED_SLIDES = 32
# Scattered tiles show how many the stream keeps. Its speed needs neighbouring tiles, which share source tiles.
_SCATTERED_TILES, _TIMED_CPU_TILES, _TIMED_GPU_TILES = 64, 1024, 16_384
_TIMED_SECONDS = 3.0
# A slide's record, which is stored twice, and the metadata of its arrays.
_METADATA_BYTES = 5000


@dataclass(frozen=True)
class _Header:
    source: SlideSource
    candidates: int = 0
    """The number of tiles in its grid or its tile list."""
    file_bytes: int = 0
    fault: str = ""


def estimate_job(sources: list[SlideSource], config: WorkerConfig, workers: WorkerSettings, quiet: bool) -> DryRun:
    device, console, tiles = resolve_device(config.device), plain_console(quiet), config.runs[0].tiles
    uses_every_gpu = workers.workers and ":" not in config.device
    devices = device.choose(gpu=gpu_count() if uses_every_gpu else 1, cpu=1)
    streams = [make_stream_config(spec.tiles, device, config.coords_from, config.min_focus) for spec in config.runs]
    tile_lists = None if config.coords_from is None else open_tile_lists(config.coords_from, tiles)
    console.print(f"reading the headers of {len(sources):,} slides")
    states = fingerprint_slides(sources, streams[0].regions, tile_lists, workers.timeout)
    estimates, stream_keys = [], set[str]()
    for spec, stream in zip(config.runs, streams, strict=True):
        run = prepare_run(spec, stream, config.batch_size)
        estimate, headers = _check_slides(spec, run, states, config.redone, workers.timeout)
        if headers:
            console.print(f"planning and timing {min(len(headers), _SAMPLED_SLIDES)} of the slides for {spec.out}")
            with device.selected():
                estimate = _measure(estimate, headers, run, devices, is_stream_shared=run.stream_key in stream_keys)
            stream_keys.add(run.stream_key)
        estimates.append(estimate)
    out = config.runs[0].out.absolute()
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    return DryRun(estimates, str(device.memory), devices, shutil.disk_usage(existing).free)


def _check_slides(
    spec: RunSpec, run: PreparedRun, states: list[ResumeState], redone: frozenset[str] | None, timeout: float
) -> tuple[RunEstimate, list[_Header]]:
    """Sort the slides as the job would, and return the headers of those that it would process."""
    if not RequestedRun(run.settings, run.description).is_new(spec.out, redone):
        states = compare_with_run(states, Run(spec.out), spec.tiles, redone is not None, timeout)
    failing = {state.slide_id: state.refusal for state in states if state.refusal}
    finished = [state.slide_id for state in states if state.record and not state.refusal]
    headers = map_with_timeout(
        partial(_read_header, stream=run.stream),
        [state for state in states if not (state.record or state.refusal)],
        timeout,
        lambda state: _Header(state.source, fault=f"reading its header has hung for {timeout:g} s; check its storage"),
    )
    failing |= {header.source.id: header.fault for header in headers if header.fault}
    readable = [header for header in headers if not header.fault]
    return RunEstimate(spec.out, [header.source.id for header in readable], finished, failing), readable


def _read_header(state: ResumeState, stream: StreamConfig) -> _Header:
    source, settings = state.source, stream.settings
    try:
        with source.open(settings.slide_mpp, settings.reader, settings.icc) as slide:
            listed, side = stream.tiles_of(slide) if stream.tiles_of else (None, None)
            geometry = choose_geometry(slide, settings, side)
            slide.layer(geometry.level)  # Indexing the level finds a truncated file.
            positions = grid_positions(slide.levels[geometry.level], geometry) if listed is None else listed
        return _Header(source, len(np.asarray(positions)), main_file(source.path).stat().st_size, state.selection_error)
    except (SlideError, OSError) as error:
        return _Header(source, fault=one_line(error))


def _measure(
    estimate: RunEstimate, headers: list[_Header], run: PreparedRun, devices: int, is_stream_shared: bool
) -> RunEstimate:
    assert run.encoder and run.description
    stream, device = replace(run.stream, draws_masks=True), run.stream.destination
    # A file's size follows its amount of tissue, so the sample is spread evenly over the sizes.
    ordered = sorted(headers, key=lambda header: header.file_bytes)
    sample = [ordered[row] for row in _spread(len(ordered), _SAMPLED_SLIDES)]
    _plan(0, sample[0], stream)  # The first plan also loads the kernels, so it is not timed.
    started = time.perf_counter()
    jobs, mask_bytes = zip(*prefetch(partial(_plan, stream=stream), sample, planner_threads()), strict=True)
    planning_seconds = (time.perf_counter() - started) / len(sample)

    scattered = [_with_tiles(job, partial(_spread, most=_SCATTERED_TILES)) for job in jobs]
    tried, images = np.array([job.planned_tiles for job in scattered]), None
    for batch in _batches(scattered, run):
        images = batch.images.clone() if images is None else images
    # Over 1% of a few tiles may be damaged in a slide that would not fail, so only planning decides that.
    failing = estimate.failing | {job.report.slide_id: job.report.reason for job in jobs if job.plan is None}
    kept_fraction = np.array([job.report.tiles for job in scattered]) / np.maximum(tried, 1)
    tiles, error = _estimate_total(
        kept_fraction * [job.planned_tiles for job in jobs],
        np.array([header.candidates for header in sample]),
        np.array([header.candidates for header in headers]),
    )
    stream_rate = encoder_rate = None
    tile_seconds = 0.0
    if images is not None:
        encoder_rate = _encoder_rate(run.encoder, images, run.batch_size)
        block = partial(_central_block, most=device.choose(gpu=_TIMED_GPU_TILES, cpu=_TIMED_CPU_TILES))
        shuffled = np.random.default_rng(0).permutation(len(jobs))
        stream_rate = _stream_rate([_with_tiles(jobs[row], block) for row in shuffled], run)
        tile_seconds = 1 / encoder_rate + (1 / stream_rate if stream_rate and not is_stream_shared else 0)
    planning, working = 0 if is_stream_shared else planning_seconds * len(headers), tiles * tile_seconds / devices
    per_slide = _METADATA_BYTES + sum(mask_bytes) / len(sample)
    return replace(
        estimate,
        pending=[slide_id for slide_id in estimate.pending if slide_id not in failing],
        failing=failing,
        sampled_slides=len(sample),
        tiles=tiles,
        tiles_error=error,
        # Slides are planned on the CPU, so that work overlaps only with a GPU's.
        seconds=device.choose(gpu=max(planning, working), cpu=planning + working),
        disk_bytes=round(tiles * bytes_per_tile(run.description["width"]) + per_slide * len(headers)),
        stream_tiles_per_second=stream_rate,
        encoder_tiles_per_second=encoder_rate,
    )


def _plan(index: int, header: _Header, stream: StreamConfig) -> tuple[SlideJob, int]:
    """Plan a slide and draw its masks, as the job does. Return the size of the mask files too."""
    job, mask_bytes = start_job(index, header.source, stream), 0
    if job.plan and job.picture and job.outline:
        picture = job.picture.with_tiles(job.plan.selection.coords, job.report.tile_side or 0)
        mask_bytes = len(picture) + len(job.outline.geojson())
    return replace(job, picture=None, outline=None), mask_bytes


def _with_tiles(job: SlideJob, choose: Callable[[int], Indices]) -> SlideJob:
    """Return a new job for some of a slide's planned tiles. `choose` is given their number."""
    if job.plan is None:
        return replace(job)
    is_chosen = np.zeros(job.planned_tiles, bool)
    is_chosen[choose(job.planned_tiles)] = True
    plan = replace(job.plan, selection=job.plan.selection.subset(is_chosen))
    return SlideJob(job.index, SlideReport(job.report.slide_id), plan)


def _spread(count: int, most: int) -> Indices:
    chosen = min(count, most)
    return (2 * np.arange(chosen) + 1) * count // max(1, 2 * chosen)


def _central_block(count: int, most: int) -> Indices:
    return np.arange(min(count, most)) + max(0, count - most) // 2


def _batches(jobs: list[SlideJob], run: PreparedRun) -> Generator[Batch, None, None]:
    with closing(render_chunks((job for job in jobs), run.stream)) as chunks:
        yield from (event for event in batches(chunks, run.batch_size, run.stream.device) if isinstance(event, Batch))


def _stream_rate(jobs: list[SlideJob], run: PreparedRun) -> float:
    tiles, started = 0, time.perf_counter()
    with closing(_batches(jobs, run)) as stream:
        for batch in stream:
            tiles += len(batch)
            if time.perf_counter() - started > _TIMED_SECONDS:
                break
        return tiles / (time.perf_counter() - started)


def _encoder_rate(encoder: Encoder, images: torch.Tensor, batch_size: int) -> float:
    """Time full batches, for a few seconds or at most 256 batches."""
    batch = images[torch.arange(batch_size) % len(images)]
    encoder(batch, batch_size).cpu()  # The first batch compiles the model and checks its precision.
    count, started = 0, time.perf_counter()
    while count < 2 or (count < 256 and time.perf_counter() - started < _TIMED_SECONDS):
        encoder(batch, batch_size).cpu()
        count += 1
    return count * batch_size / (time.perf_counter() - started)


def _estimate_total(values: NDArray[np.float64], sizes: Indices, all_sizes: Indices) -> tuple[int, int]:
    """Return the ratio estimate of the values' total over all slides, and its standard error."""
    sampled, slides, ratio = len(values), len(all_sizes), values.sum() / max(1, sizes.sum())
    variance = np.var(values - ratio * sizes, ddof=1) if sampled < slides else 0
    return round(ratio * all_sizes.sum()), round(slides * np.sqrt(variance * (1 - sampled / slides) / sampled))
