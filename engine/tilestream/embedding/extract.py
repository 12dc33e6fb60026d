"""`embed` and `tile`: stream slides into run folders."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..core.errors import InputError
from ..core.threads import core_count
from ..encoders.settings import EncoderSettings
from ..runs.progress import JobProgress, Summary
from ..runs.writer import cannot_write
from ..tiling.settings import TileSettings
from .resume import standing
from .scan import Survey, examine_each
from .settings import ComputeSettings, WorkerSettings
from .tracker import Ledger
from .workers.messages import Assignment, Target, Task
from .workers.pool import Crew
from .workers.supervisor import Supervisor


def targets_for(out: Path, encoders: Sequence[tuple[TileSettings, EncoderSettings]]) -> list[Target]:
    """One encoder's run is `out`. Several have a folder each in it."""
    if len(encoders) == 1:
        return [Target(out, *encoders[0])]
    if (out / "run.json").exists():
        raise InputError(f"{out} is one encoder's run, and several need a folder of runs; choose another --out")
    names = [re.sub(r"[^\w.-]+", "-", Path(model.encoder).name).strip(".-") or "encoder" for _, model in encoders]
    if twice := [name for name in names if [each.casefold() for each in names].count(name.casefold()) > 1]:
        raise InputError(f"two encoders would share {out / twice[0]}; give each once, or embed them apart")
    return [Target(out / name, *encoder) for name, encoder in zip(names, encoders, strict=True)]


def extract(
    slides: Slides,
    targets: list[Target],
    compute: ComputeSettings,
    workers: WorkerSettings,
    coords_from: Path | None = None,
    quiet: bool = False,
    redo: bool = False,
) -> list[Summary]:
    """With `redo`, finished slides are processed again, and a run's encoder or settings may change."""
    started, tiles = time.perf_counter(), targets[0].tiles
    core_count()  # refuses a bad TILESTREAM_CORES here, and not in every worker
    listed = list_slides(slides)
    sources = _shard(listed, *workers.shard_of)
    survey = Survey(tiles, coords_from)
    redone = frozenset(source.id for source in listed) if redo else None
    assignment = Assignment(targets, coords_from, str(compute.device), compute.batch_size, redone=redone)
    try:
        with ExitStack() as stack:
            ledger = stack.enter_context(closing(Ledger(targets, stack.enter_context(JobProgress(quiet)))))
            crew = stack.enter_context(closing(Crew(assignment, workers)))
            supervisor = stack.enter_context(closing(Supervisor(crew, ledger, workers.timeout)))
            # While the first worker loads its model.
            sightings = survey.look_at(sources, workers.timeout)
            ledger.open(supervisor.wait_until_ready())
            by_run = [
                examine_each(
                    sightings, partial(standing, run=writer.run, slide_mpp=tiles.slide_mpp, redo=redo), workers.timeout
                )
                for writer in ledger.writers
            ]
            tasks = []
            for number, (source, *standings) in enumerate(zip(sources, *by_run, strict=True)):
                if lacking := {target: own for target, own in enumerate(standings) if not ledger.settle(target, own)}:
                    tasks.append(Task(number, source, lacking))
            supervisor.work_through(tasks)
    except OSError as error:
        raise cannot_write(targets[0].out, error) from error
    for summary in ledger.summaries:
        summary.seconds = time.perf_counter() - started
    return ledger.summaries


def _shard(sources: list[SlideSource], shard: int, shards: int) -> list[SlideSource]:
    """By a hash of the id, so that shards agree even if their lists of slides differ."""
    return [
        each
        for each in sources
        if int(hashlib.sha256(each.id.casefold().encode(errors="replace")).hexdigest(), 16) % shards == shard
    ]
