"""Sets the stream, the model and the loop to work."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ..cohorts.slide_list import Slides
from ..core.errors import InputError, StoppedError, one_line
from ..core.threads import core_count, limit_cores
from ..embedding.stream_config import stored_settings
from ..encoders.from_timm import create_timm
from ..encoders.weights import explain_load_errors
from ..runs.progress import plain_console
from ..stream.samplers import Sampler, TwoLevelSampler, UniformSampler
from ..stream.settings import CacheSettings
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..stream.view_specs import moco_views
from ..stream.views import Views
from ..tiling.settings import TileSettings
from ..training.backbones import compile_blocks, create_backbone
from ..training.loop import Loop, Metrics, Schedule
from ..training.ranks import Ranks
from ..training.settings import LoopSettings
from ..training.stepper import Stepper, sgd
from .batch_effect import Probe
from .checkpoints import Keeper
from .collapse import CollapseDetector
from .feed import ViewFeed
from .folder import Progress, lock_folder, stored_progress
from .moco import MoCo, Normalisation
from .monitor import Monitor
from .settings import EPOCHS, PretrainConfig, PretrainSettings, PretrainTiles
from .training_set import training_set

_MOMENTUM = 0.9
_PROBE_STEPS = 500
_PLANNING_LINE_SECONDS = 10


@dataclass(frozen=True)
class Outcome:
    step: int
    steps: int
    signal: int
    """What stopped it early, or 0."""
    failed_slides: int
    is_first_rank: bool


def pretrain(
    slides: Slides,
    out: Path,
    tiles: TileSettings,
    method: PretrainSettings,
    training: LoopSettings,
    caches: CacheSettings,
    quiet: bool = False,
) -> Outcome:
    ranks = Ranks.of_this_process(training.device)
    limit_cores(core_count())
    chosen = training_set(slides, method.splits, method.split or 0, method.listed_only)
    options: dict[str, Any] = asdict(tiles) | {"mpp": [tiles.mpp, *(method.extra_mpp or ())], "cache": caches}
    views, sampler = Views(moco_views(tiles.size), dtype=torch.uint8), _sampler(method, ranks)
    stream = TileStream(
        chosen.slides, sampler=sampler, batch_size=method.batch, device=ranks.device, views=views, **options
    )
    try:
        with ExitStack() as stack:
            stored = stored_progress(out, settings := _fixed_settings(stream, method, ranks))
            model, normalisation = _model(method, tiles.size, ranks, training.compile, stored)
            if ranks.is_first:
                stack.enter_context(lock_folder(out))
            console = plain_console(quiet or not ranks.is_first)
            if _has_weights_tag(method.arch) and not normalisation:
                console.print(
                    f"an earlier version started {out} from random weights, not from those of {method.arch}; "
                    "choose another --out to start from them",
                    style="yellow",
                )
            if chosen.left_out:
                console.print(f"split {method.split or 0} leaves out these slides: {chosen.summary()}")
            stream.plan(_planning_listener(console, len(stream.slides)))
            stack.enter_context(ranks.joined())
            stepper = Stepper(model, sgd(_MOMENTUM, method.weight_decay), ranks, training)
            keeper = Keeper(out, stream, chosen, method, stepper, settings, normalisation, console)
            if keeper.progress.step == keeper.progress.steps:
                keeper.restore_encoder()
                signal = 0
            else:
                signal = _train(model, keeper, ViewFeed(stream, plain_console(quiet)), method, training, console)
            if keeper.progress.collapsed:
                raise InputError(
                    f"the model in {out} collapsed, and gives all tiles the same output; "
                    "train again into another --out with a lower --learning-rate, a larger --batch or more steps"
                )
            return Outcome(keeper.progress.step, keeper.progress.steps, signal, keeper.failed_slides, ranks.is_first)
    except OSError as error:
        raise InputError(f"cannot write {out} ({one_line(error)}); make room, then run it again") from error


def _train(
    model: MoCo, keeper: Keeper, feed: ViewFeed, method: PretrainSettings, training: LoopSettings, console: Console
) -> int:
    """Returns the signal that stopped it, or 0."""
    stepper, first, steps = keeper.stepper, keeper.progress.step, keeper.progress.steps
    ranks = stepper.ranks
    monitor = Monitor(keeper.folder, console, first, steps, method.batch * ranks.count) if ranks.is_first else None
    probe, collapse = Probe(feed.access), CollapseDetector()

    def observe(step: int, metrics: Metrics) -> None:
        metrics, is_probed = metrics | feed.metrics(step), step % _PROBE_STEPS == 0 or step == steps
        if monitor:
            metrics |= probe.score(model, stepper) if is_probed else {}
            monitor.add(step, metrics)
        has_collapsed = collapse.update(step, metrics)
        # A model can recover, so only a collapse that lasts to the end fails the job.
        if step == steps:
            keeper.progress = replace(keeper.progress, collapsed=any(ranks.gather(has_collapsed)))
        elif has_collapsed and is_probed:
            console.print(f"at step {step:,} the model has collapsed: all tiles get the same output", style="yellow")

    schedule = Schedule(steps, method.learning_rate, ranks.count)
    loop = Loop(stepper, schedule, method.seed, keeper.save, 60 * training.checkpoint_minutes, observe)
    with closing(monitor) if monitor else nullcontext():
        return loop.run(feed.views(first), first)[1]


def _sampler(method: PretrainSettings, ranks: Ranks) -> Sampler:
    options = {name: getattr(method, name) for name in ("seed", "jitter", "pool", "pool_steps")}
    options |= {"rank": ranks.rank, "ranks": ranks.count}
    return TwoLevelSampler(method.slides_a_batch, **options) if method.slides_a_batch else UniformSampler(**options)


def _has_weights_tag(arch: str) -> bool:
    """timm names pretrained weights as ARCHITECTURE.TAG."""
    return "." in arch


def _model(
    method: PretrainSettings, size: int, ranks: Ranks, compile: bool, stored: Progress | None
) -> tuple[MoCo, Normalisation | None]:
    """A job that resumes keeps the normalisation that it started with, and needs no download."""
    queue = 0 if method.slides_a_batch else method.queue
    if 0 < queue < method.batch * ranks.count:
        raise InputError(f"--queue {queue} is less than a step's {method.batch * ranks.count} keys; raise it")
    torch.manual_seed(method.seed)
    backbone, width = create_backbone(method.arch, size)
    normalisation = stored.normalisation if stored else None
    if _has_weights_tag(method.arch) and not stored:
        with explain_load_errors(method.arch, is_local=False, alternative="leave out the tag to start from scratch"):
            pretrained = create_timm(method.arch, None, pretrained=True, size=size)
            backbone.load_state_dict(pretrained.state_dict())
        normalisation = {name: list(pretrained.pretrained_cfg[name]) for name in ("mean", "std")}
    model = MoCo(backbone, width, method.temperature, method.key_momentum, queue, normalisation)
    for encoder in (model.query, model.key) if compile else ():
        compile_blocks(encoder.backbone)
    return model, normalisation


def _fixed_settings(stream: TileStream, method: PretrainSettings, ranks: Ranks) -> dict[str, Any]:
    """The split counts through the slides that it leaves. The rate may change, to go on after diverging."""
    free = "splits", "split", "listed_only", "learning_rate"
    fixed = {name: value for name, value in asdict(method).items() if name not in free}
    fixed |= {
        "slides_per_batch": method.slides_a_batch or "random",
        "epochs": None if method.steps else method.epochs or EPOCHS,
    }
    return (
        stored_settings(stream.config) | fixed | {"ranks": ranks.count, "slides": [each.id for each in stream.slides]}
    )


def _planning_listener(console: Console, total: int) -> Callable[[SlideReport], None]:
    done, shown_at = 0, time.perf_counter()

    def listen(report: SlideReport) -> None:
        nonlocal done, shown_at
        done += 1
        if report.status != "done":
            console.print(f"{report.status:6} {report.slide_id}: {report.reason}", style="yellow")
        if time.perf_counter() - shown_at >= _PLANNING_LINE_SECONDS:
            console.print(f"planned {done:,}/{total:,} slides")
            shown_at = time.perf_counter()

    return listen


@dataclass(frozen=True)
class PretrainResult:
    path: Path
    steps: int
    failed_slides: int
    is_first_rank: bool

    def __fspath__(self) -> str:
        return str(self.path.absolute())

    def summary(self) -> str:
        if not self.is_first_rank:
            return ""
        failed = f"; {self.failure}" if self.failure else ""
        encoder = self.path if len(self.path.parts) > 1 else f"./{self.path}"
        return f"{self.steps:,} steps done{failed}; embed with --encoder {encoder}"

    @property
    def failure(self) -> str:
        return f"{self.failed_slides} slides failed, see {self.path / 'slides.csv'}" if self.failed_slides else ""


def run(config: PretrainConfig) -> PretrainResult:
    out, tiles, method = Path(config.out), config.part(PretrainTiles), config.part(PretrainSettings)
    outcome = pretrain(config.slides, out, tiles, method, config.part(LoopSettings), config.part(CacheSettings))
    if outcome.signal:
        raise StoppedError(outcome.step, outcome.steps, outcome.signal)
    return PretrainResult(out, outcome.step, outcome.failed_slides, outcome.is_first_rank)
