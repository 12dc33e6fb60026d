"""Runs `pretrain`: builds the stream and the model, and trains until the last step or a signal."""

import os
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console

from ..core.errors import InputError, SlideError, StoppedError, one_line
from ..core.notation import counted
from ..core.threads import core_count, limit_cores
from ..embedding.stream_config import stored_settings
from ..encoders.checkpoint import Architecture
from ..runs.progress import plain_console
from ..runs.related import rejected_by_sources
from ..stream.hung_slides import StorageHangsError
from ..stream.samplers import Sampler, TwoLevelSampler, UniformSampler
from ..stream.settings import CacheSettings
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..stream.views import Views, require_dali
from ..training.loop import StepInputs, StepMetrics, TrainingLoop
from ..training.ranks import Ranks
from .checkpoint_scores import CheckpointScores
from .dinov2 import DinoMethod
from .folder import CheckpointManager, lock_folder
from .initial_weights import initial_model, untrained_model
from .method import Method
from .moco import MocoMethod
from .monitor import CollapseDetector, FeatureEvaluator, MetricsLogger, start_wandb
from .progress import KEPT, SCORES, TrainingProgress, rejected_at_start, stored_progress
from .settings import EPOCHS, DinoSettings, MocoSettings, PretrainConfig, PretrainingTileSettings, PretrainSettings
from .training_set import TrainingSet, training_set

if TYPE_CHECKING:
    import pandas as pd

_METHODS: dict[str, type[Method]] = {"moco": MocoMethod, "dinov2": DinoMethod}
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
    def evaluation(self) -> "pd.DataFrame":
        """evaluation.csv, which `evaluate` gives one row for the initial weights and one for each checkpoint."""
        import pandas as pd

        return pd.read_csv(self.path / SCORES)

    @property
    def checkpoints(self) -> list[Path]:
        """The folders of the encoders that `keep_every` kept, in the order of their steps."""
        return sorted(file.parent for file in (self.path / KEPT).glob("step-*/encoder.json"))

    @property
    def failure(self) -> str:
        failed = counted(self.failed_slides, "slide")
        return f"{failed} failed; see {self.path / 'slides.csv'}" if self.failed_slides else ""

    def summary(self) -> str:
        if not self.is_first_rank:
            return ""
        failed = f"; {self.failure}" if self.failure else ""
        encoder = self.path if len(self.path.parts) > 1 else f"./{self.path}"
        return f"{self.steps:,} steps done{failed}; embed with --encoder {encoder}"


def run(config: PretrainConfig) -> PretrainResult:
    require_dali("pretraining")
    out, ranks = Path(config.out), Ranks.of_this_process(config.device)
    config = config.resolved(ranks.count)
    limit_cores(core_count())
    # A job that resumes keeps its slides, so that a decision in the viewer cannot stop days of training.
    rejected_now, at_start = list(rejected_by_sources(config.slides, config.keep)), rejected_at_start(out)
    rejected = rejected_now if at_start is None else at_start
    slides = training_set(config.slides, config.splits, config.split or 0, config.listed_only, rejected)
    stream = _create_stream(config, slides, ranks)
    console = plain_console(quiet=not ranks.is_first)
    try:
        with ExitStack() as stack:
            settings = _fixed_settings(stream, config, ranks) | {"rejected": rejected or None}
            method = _create_method(config, ranks, stored_progress(out, settings))
            stream.views, scores = Views(method.views, dtype=torch.uint8), None
            if ranks.is_first:
                if config.evaluate is not None:
                    scores = CheckpointScores(config, ranks.device, console)
                stack.enter_context(lock_folder(out))
            if config.has_weights_tag and not method.initial.normalisation:
                console.print(
                    f"an earlier version started {out} from random weights, not from those of {config.arch}; "
                    "choose another --out to start from them",
                    style="yellow",
                )
            if slides.left_out:
                subject = f"split {config.split or 0}" if config.splits else "the job"
                console.print(f"{subject} leaves out these slides: {slides.summary()}")
            if changed := sorted(slides.changed_by(rejected_now)):
                console.print(
                    f"{out} keeps the slides that it started with, although the decision on {len(changed):,} of them, "
                    f"such as {changed[0]}, has changed; choose another --out to train again",
                    style="yellow",
                )
            stream.plan(_planning_listener(console, len(stream.slides)))
            stack.enter_context(ranks.joined())
            stepper = stack.enter_context(closing(method.stepper()))
            checkpoints = CheckpointManager(out, stream, slides, method, stepper, settings, console)
            checkpoints.restore_encoder()
            signal = 0
            if checkpoints.progress.step == checkpoints.progress.steps:
                if scores:
                    scores.add(checkpoints)
            else:
                signal = _train(method, checkpoints, _ViewLoader(stream, method), scores, console)
            ranks.gather(None)  # A rank that ended with an error would make torchrun kill an evaluation.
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

    def __init__(self, stream: TileStream, method: Method) -> None:
        self._stream, self._method, self.access = stream, method, stream.plan()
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
                        yield self._method.inputs(batch.views, self._stream.step)
            except SlideError as error:
                if isinstance(error, StorageHangsError) or (seconds := next(delays, None)) is None:
                    raise
                self._console.print(f"trying again in {seconds} s: {error}", style="yellow")
                time.sleep(seconds)

    def metrics(self, batch_number: int) -> StepMetrics:
        before, self._fetched_bytes = self._fetched_bytes, self.access.fetched_bytes
        return {"slides": self._slides_in_batch.pop(batch_number), "fetched_mb": (self._fetched_bytes - before) / 1e6}


def _train(
    method: Method,
    checkpoints: CheckpointManager,
    loader: _ViewLoader,
    scores: CheckpointScores | None,
    console: Console,
) -> int:
    """Return the signal that stopped the training, or 0."""
    config, ranks, stepper, start = method.config, method.ranks, checkpoints.stepper, checkpoints.progress
    first, steps = start.step, start.steps
    evaluator = FeatureEvaluator(loader.access, method.encoder, stepper)
    collapse = CollapseDetector(method.starts_collapsed)
    logger: MetricsLogger | None = None

    def observe(step: int, metrics: StepMetrics) -> None:
        metrics = metrics | loader.metrics(start.earlier_steps + step)
        is_evaluated = step % _EVALUATION_STEPS == 0 or step == steps
        if logger:
            if is_evaluated:
                metrics |= evaluator.evaluate(loop.watched)
            logger.add(step, metrics)
        has_collapsed = collapse.update(step, metrics)
        # A model can recover, so only a collapse that lasts to the end fails the job.
        if step == steps:
            checkpoints.progress = replace(checkpoints.progress, collapsed=any(ranks.gather(has_collapsed)))
        elif has_collapsed and is_evaluated:
            console.print(f"at step {step:,} the model has collapsed: all tiles get the same output", style="yellow")

    def score_checkpoint() -> None:
        if scores and logger and (new := scores.add(checkpoints, loop.watched)):
            logger.add_scalars(checkpoints.progress.step, new)

    loop = TrainingLoop(
        stepper,
        method.schedule(steps),
        config.seed,
        checkpoints.save,
        60 * config.checkpoint_minutes,
        observe,
        save_every=config.keep_every,
        before_step=lambda step: method.before_step(step, steps),
        after_save=score_checkpoint,
    )
    with ExitStack() as stack:
        if ranks.is_first:
            folder, wandb_run = checkpoints.folder, None
            if config.wandb:
                wandb_run = stack.enter_context(start_wandb(config.wandb, folder, start.job_id, start.settings))
            logger = MetricsLogger(folder, console, first, steps, config.batch * ranks.count, method.metrics, wandb_run)
            stack.callback(logger.close)
        score_checkpoint()
        _, signal = loop.run(loader.views(start.earlier_steps + first), first)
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
        cache=config.part(CacheSettings),
        **tiles,
    )


def _sampler(method: PretrainSettings, ranks: Ranks) -> Sampler:
    options = {name: getattr(method, name) for name in ("seed", "jitter", "pool", "pool_steps")}
    options |= {"rank": ranks.rank, "ranks": ranks.count}
    return TwoLevelSampler(method.slide_count, **options) if method.slide_count else UniformSampler(**options)


def _create_method(config: PretrainConfig, ranks: Ranks, stored: TrainingProgress | None) -> Method:
    """A job that resumes keeps the architecture and normalisation that it started with, and needs no download."""
    if stored:
        architecture = Architecture(**stored.architecture) if stored.architecture else Architecture(config.arch)
        initial = untrained_model(config, architecture, stored.normalisation)
    else:
        initial = initial_model(config)
    return _METHODS[config.method](config, initial, ranks)


def _fixed_settings(stream: TileStream, config: PretrainConfig, ranks: Ranks) -> dict[str, Any]:
    """Return the settings that must stay the same when the job resumes.

    The split is covered by the list of slides. The learning rate may change, so that a job can go on after diverging.
    """
    free = "splits", "split", "listed_only", "learning_rate", "total_batch", "checkpoint_activations"
    groups = PretrainSettings, MocoSettings if config.method == "moco" else DinoSettings
    fixed = {name: value for group in groups for name, value in vars(config.part(group)).items() if name not in free}
    fixed |= {
        "init": os.fspath(config.init) if config.init else None,
        "slides_per_batch": config.slide_count or "random",
        "epochs": None if config.steps else config.epochs or EPOCHS,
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
