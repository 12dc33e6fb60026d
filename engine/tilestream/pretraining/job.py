"""Runs `pretrain`: builds the stream and the model, and trains until the last step or a signal."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console

from ..core.errors import InputError, SlideError, StoppedError, one_line
from ..core.threads import core_count, limit_cores
from ..embedding.stream_config import stored_settings
from ..encoders.from_timm import create_timm
from ..encoders.weights import explain_load_errors
from ..runs.progress import plain_console
from ..stream.samplers import Sampler, TwoLevelSampler, UniformSampler
from ..stream.settings import CacheSettings
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..stream.views import Views, moco_views
from ..training.backbones import compile_blocks, create_backbone
from ..training.loop import CosineSchedule, StepInputs, StepMetrics, TrainingLoop
from ..training.ranks import Ranks
from ..training.settings import LoopSettings
from ..training.stepper import Stepper, sgd
from .folder import CheckpointManager, lock_folder
from .moco import MoCo, Normalisation
from .monitor import CollapseDetector, FeatureEvaluator, MetricsLogger
from .progress import TrainingProgress, stored_progress
from .settings import EPOCHS, PretrainConfig, PretrainingTileSettings, PretrainSettings
from .training_set import TrainingSet, training_set

if TYPE_CHECKING:
    import pandas as pd

_MOMENTUM = 0.9
_EVALUATION_STEPS = 500
_PLANNING_LINE_SECONDS = 10
_RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60)


@dataclass(frozen=True)
class PretrainResult:
    """A finished pretraining job. Pass it to `embed` or `load_encoder` as the encoder."""

    path: Path
    steps: int
    failed_slides: int
    is_first_rank: bool

    def __fspath__(self) -> str:
        return str(self.path.absolute())

    __str__ = __fspath__

    @property
    def metrics(self) -> "pd.DataFrame":
        """metrics.csv, which has one row for each step."""
        import pandas as pd

        return pd.read_csv(self.path / "metrics.csv")

    @property
    def failure(self) -> str:
        return f"{self.failed_slides} slides failed, see {self.path / 'slides.csv'}" if self.failed_slides else ""

    def summary(self) -> str:
        if not self.is_first_rank:
            return ""
        failed = f"; {self.failure}" if self.failure else ""
        encoder = self.path if len(self.path.parts) > 1 else f"./{self.path}"
        return f"{self.steps:,} steps done{failed}; embed with --encoder {encoder}"


def run(config: PretrainConfig) -> PretrainResult:
    out, ranks = Path(config.out), Ranks.of_this_process(config.device)
    limit_cores(core_count())
    slides = training_set(config.slides, config.splits, config.split or 0, config.listed_only)
    stream = _create_stream(config, slides, ranks)
    console = plain_console(quiet=not ranks.is_first)
    try:
        with ExitStack() as stack:
            settings = _fixed_settings(stream, config.part(PretrainSettings), ranks)
            model, normalisation = _create_model(config, ranks, stored_progress(out, settings))
            if ranks.is_first:
                stack.enter_context(lock_folder(out))
            if _has_weights_tag(config.arch) and not normalisation:
                console.print(
                    f"an earlier version started {out} from random weights, not from those of {config.arch}; "
                    "choose another --out to start from them",
                    style="yellow",
                )
            if slides.left_out:
                console.print(f"split {config.split or 0} leaves out these slides: {slides.summary()}")
            stream.plan(_planning_listener(console, len(stream.slides)))
            stack.enter_context(ranks.joined())
            stepper = Stepper(model, sgd(_MOMENTUM, config.weight_decay), ranks, config.part(LoopSettings))
            checkpoints = CheckpointManager(out, stream, slides, config, stepper, settings, normalisation, console)
            signal = 0
            if checkpoints.progress.step == checkpoints.progress.steps:
                checkpoints.restore_encoder()
            else:
                signal = _train(config, model, checkpoints, _ViewLoader(stream), console)
    except OSError as error:
        raise InputError(f"cannot write {out} ({one_line(error)}); free some space, then run it again") from error
    progress = checkpoints.progress
    if progress.collapsed:
        raise InputError(
            f"the model in {out} collapsed, and gives all tiles the same output; "
            "train again into another --out with a lower --learning-rate, a larger --batch or more steps"
        )
    if signal:
        raise StoppedError(progress.step, progress.steps, signal)
    return PretrainResult(out, progress.step, checkpoints.failed_slides, ranks.is_first)


class _ViewLoader:
    """Gives the stream's augmented views to the training loop, and retries if the storage fails for a short time."""

    def __init__(self, stream: TileStream) -> None:
        self._stream, self.access = stream, stream.plan()
        self._console = plain_console(quiet=False)  # Every rank reports the faults that it meets.
        self._slides_in_batch: dict[int, int] = {}
        self._fetched_bytes = 0

    def views(self, first: int) -> Generator[StepInputs, None, None]:
        self._stream.step = first
        delays = iter(_RETRY_SECONDS)
        while True:
            try:
                with closing(self._stream.sampled()) as batches:
                    for batch in batches:
                        for fault in self.access.new_faults():
                            self._console.print(fault, style="yellow")
                        self._slides_in_batch[self._stream.step] = len(set(batch.slide.tolist()))
                        delays = iter(_RETRY_SECONDS)
                        yield batch.views
            except SlideError as error:
                if (seconds := next(delays, None)) is None:
                    raise
                self._console.print(f"trying again in {seconds} s: {error}", style="yellow")
                time.sleep(seconds)

    def metrics(self, step: int) -> StepMetrics:
        before, self._fetched_bytes = self._fetched_bytes, self.access.fetched_bytes
        return {"slides": self._slides_in_batch.pop(step), "fetched_mb": (self._fetched_bytes - before) / 1e6}


def _train(
    config: PretrainConfig, model: MoCo, checkpoints: CheckpointManager, loader: _ViewLoader, console: Console
) -> int:
    """Return the signal that stopped the training, or 0."""
    stepper, first, steps = checkpoints.stepper, checkpoints.progress.step, checkpoints.progress.steps
    ranks, logger = stepper.ranks, None
    if ranks.is_first:
        logger = MetricsLogger(checkpoints.folder, console, first, steps, config.batch * ranks.count)
    evaluator, collapse = FeatureEvaluator(loader.access, model, stepper), CollapseDetector()

    def observe(step: int, metrics: StepMetrics) -> None:
        metrics = metrics | loader.metrics(step)
        is_evaluated = step % _EVALUATION_STEPS == 0 or step == steps
        if logger:
            if is_evaluated:
                metrics |= evaluator.evaluate()
            logger.add(step, metrics)
        has_collapsed = collapse.update(step, metrics)
        # A model can recover, so only a collapse that lasts to the end fails the job.
        if step == steps:
            checkpoints.progress = replace(checkpoints.progress, collapsed=any(ranks.gather(has_collapsed)))
        elif has_collapsed and is_evaluated:
            console.print(f"at step {step:,} the model has collapsed: all tiles get the same output", style="yellow")

    schedule = CosineSchedule(steps, config.learning_rate, ranks.count)
    loop = TrainingLoop(stepper, schedule, config.seed, checkpoints.save, 60 * config.checkpoint_minutes, observe)
    with closing(logger) if logger else nullcontext():
        _, signal = loop.run(loader.views(first), first)
    return signal


def _create_stream(config: PretrainConfig, slides: TrainingSet, ranks: Ranks) -> TileStream:
    tiles: dict[str, Any] = vars(config.part(PretrainingTileSettings)) | {
        "mpp": [config.mpp, *(config.extra_mpp or ())]
    }
    return TileStream(
        slides.slides,
        sampler=_sampler(config, ranks),
        batch_size=config.batch,
        device=ranks.device,
        min_focus=config.min_focus,
        views=Views(moco_views(config.size), dtype=torch.uint8),
        cache=config.part(CacheSettings),
        **tiles,
    )


def _sampler(method: PretrainSettings, ranks: Ranks) -> Sampler:
    options = {name: getattr(method, name) for name in ("seed", "jitter", "pool", "pool_steps")}
    options |= {"rank": ranks.rank, "ranks": ranks.count}
    return TwoLevelSampler(method.slide_count, **options) if method.slide_count else UniformSampler(**options)


def _has_weights_tag(arch: str) -> bool:
    """timm names pretrained weights as ARCHITECTURE.TAG."""
    return "." in arch


def _create_model(
    config: PretrainConfig, ranks: Ranks, stored: TrainingProgress | None
) -> tuple[MoCo, Normalisation | None]:
    """A job that resumes keeps the normalisation that it started with, and needs no download."""
    queue = 0 if config.slide_count else config.queue
    if 0 < queue < config.batch * ranks.count:
        raise InputError(f"--queue {queue} is less than the {config.batch * ranks.count} keys of one step; raise it")
    torch.manual_seed(config.seed)
    backbone, width = create_backbone(config.arch, config.size)
    normalisation = stored.normalisation if stored else None
    if _has_weights_tag(config.arch) and not stored:
        with explain_load_errors(config.arch, is_local=False, alternative="leave out the tag to start from scratch"):
            pretrained = create_timm(config.arch, None, pretrained=True, size=config.size)
            backbone.load_state_dict(pretrained.state_dict())
        normalisation = {name: list(pretrained.pretrained_cfg[name]) for name in ("mean", "std")}
    model = MoCo(backbone, width, config.temperature, config.key_momentum, queue, normalisation)
    if config.compile:
        compile_blocks(model.query.backbone)
        compile_blocks(model.key.backbone)
    return model, normalisation


def _fixed_settings(stream: TileStream, method: PretrainSettings, ranks: Ranks) -> dict[str, Any]:
    """Return the settings that must stay the same when the job resumes.

    The split is covered by the list of slides. The learning rate may change, so that a job can go on after diverging.
    """
    free = "splits", "split", "listed_only", "learning_rate"
    fixed = {name: value for name, value in asdict(method).items() if name not in free}
    fixed |= {
        "slides_per_batch": method.slide_count or "random",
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
