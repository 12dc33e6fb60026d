"""Watches the training: logs its metrics, scores the batch effect, and detects a collapse."""

import time
from collections import Counter, deque
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch.optim.swa_utils import update_bn

from ..core.atomic_writes import replace_file
from ..core.errors import InputError, SlideError, one_line
from ..core.extras import install_command
from ..stream.batches import Batch
from ..stream.random_access import RandomAccess
from ..stream.samplers import TwoLevelSampler
from ..training.loop import StepMetrics, Watch
from ..training.stepper import Stepper
from .method import FeatureModel, mean_cosine

_COMMON_COLUMNS = ("learning_rate", "seconds", "waiting", "slides", "fetched_mb", "batch_effect")

_PRINT_SECONDS = 10.0
_EVALUATED_SLIDES, _TILES_PER_SLIDE, _EVALUATION_BATCH = 16, 16, 32
_NEIGHBOURS = 5

_COLLAPSE_STEPS = 10
# Above this mean cosine, tiles count as having the same output.
_SAME_OUTPUT = 0.9999
# Above this, all logits are nearly equal and the loss stays at ln(batch). An untrained model can start there, so this
# limit applies once the model has told tiles apart, or has had enough steps to learn to.
_SAME_LOGITS, _DIFFERENT_LOGITS, _STEPS_TO_LEARN = 0.999, 0.99, 500


class MetricsLogger:
    """Writes each step's metrics to metrics.csv, and their means to the terminal, TensorBoard and `wandb_run`."""

    def __init__(
        self,
        folder: Path,
        console: Console,
        first: int,
        steps: int,
        tiles_per_step: int,
        method_metrics: tuple[str, ...],
        wandb_run: Any = None,
    ) -> None:
        """Anything that was logged after step `first` is dropped, because those steps will be repeated."""
        from torch.utils.tensorboard import SummaryWriter

        path = folder / "metrics.csv"
        self._method_metrics, self._wandb_run = method_metrics, wandb_run
        self._columns = method_metrics + _COMMON_COLUMNS
        kept = [",".join(["step", *self._columns]) + "\n"]
        for row in path.read_text().splitlines(keepends=True) if path.exists() else []:
            step = row.partition(",")[0]
            if row.endswith("\n") and step.isdecimal() and int(step) <= first:
                kept.append(row)
        replace_file(path, "".join(kept).encode())
        self._table = path.open("a", buffering=1)
        self._board = SummaryWriter(folder / "tensorboard", purge_step=first + 1, flush_secs=30)
        self._console, self._first, self._steps, self._tiles_per_step = console, first, steps, tiles_per_step
        self._sums, self._shown_at = Counter[str](), time.perf_counter()

    def add(self, step: int, metrics: StepMetrics) -> None:
        cells = [f"{metrics[name]:.9g}" if name in metrics else "" for name in self._columns]
        self._table.write(",".join([str(step), *cells]) + "\n")
        self._sums.update(metrics | {"steps": 1})
        is_notable = "batch_effect" in metrics or step in (self._first + 1, self._steps)
        if is_notable or time.perf_counter() - self._shown_at >= _PRINT_SECONDS:
            self._show(step, metrics)

    def add_scalars(self, step: int, scalars: StepMetrics) -> None:
        for name, value in scalars.items():
            self._board.add_scalar(name, value, step)
        if self._wandb_run:
            self._wandb_run.log(scalars | {"step": step})

    def close(self) -> None:
        self._table.close()
        self._board.close()

    def _show(self, step: int, latest: StepMetrics) -> None:
        sums, self._sums, self._shown_at = self._sums, Counter(), time.perf_counter()
        means = {name: sums[name] / sums["steps"] for name in (*self._method_metrics, "slides")}
        means["tiles_per_second"] = self._tiles_per_step * sums["steps"] / sums["seconds"]
        means["waiting_fraction"] = sums["waiting"] / sums["seconds"]
        means["storage_mb_per_second"] = sums["fetched_mb"] / sums["seconds"]
        means |= {name: latest[name] for name in ("learning_rate", "batch_effect") if name in latest}
        self.add_scalars(step, means)
        left = timedelta(seconds=round((self._steps - step) * sums["seconds"] / sums["steps"]))
        parts = [f"step {step:,}/{self._steps:,}", f"loss {means['loss']:.3f}"]
        if "accuracy" in means:
            parts.append(f"accuracy {means['accuracy']:.1%}")
        if step > self._first + 1:  # The first step's time is mostly start-up.
            parts += [
                f"{means['tiles_per_second']:,.0f} tiles/s",
                f"waiting {means['waiting_fraction']:.1%}",
                f"{left} left",
            ]
        if "batch_effect" in means:
            parts.append(f"batch effect {means['batch_effect']:.2f} (chance {latest['batch_effect_by_chance']:.2f})")
        self._console.print("  ".join(parts))


def start_wandb(project: str, folder: Path, job_id: str, settings: dict[str, Any]) -> Any:
    """Start or resume the job's run in Weights & Biases. The ids of the slides are not sent."""
    try:
        import wandb
    except ImportError as error:
        raise InputError(f"--wandb needs the wandb package; run {install_command('wandb')}") from error
    config = settings | {"slides": len(settings["slides"])}
    # The terminal's output and the command line can name slides too.
    private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
    try:
        run = wandb.init(
            project=project, dir=folder, id=job_id, name=folder.name, resume="allow", config=config, settings=private
        )
    except (wandb.Error, ValueError) as error:
        advice = "check the project's name, run `wandb login`, or set WANDB_MODE=offline"
        raise InputError(f"cannot log to Weights & Biases ({one_line(error)}); {advice}") from error
    # wandb's own step cannot go back, as ours does when a job resumes.
    run.define_metric("*", step_metric="step")
    return run


class FeatureEvaluator:
    """Scores the batch effect and the similarity of the backbone's features, always on the same tiles."""

    def __init__(self, access: RandomAccess, encoder: FeatureModel, stepper: Stepper) -> None:
        self._access, self._encoder, self._stepper = access, encoder, stepper
        self._batch: Batch | None = None

    def evaluate(self, watched: Watch[Batch]) -> StepMetrics:
        """Return no metrics while the tiles cannot be read, because that should not end the job.

        Early in training, batch norm's running statistics lag behind the weights. A deep model then gives all tiles
        the same features although it is learning well. In that case the statistics are recomputed from these tiles.
        """
        try:
            batch = self._batch = self._batch or self._sample_tiles(watched)
        except SlideError:
            return {}
        images = batch.images.to(self._stepper.ranks.device.memory).permute(0, 3, 1, 2)
        with torch.no_grad(), self._stepper.autocast(), torch.compiler.set_stance("force_eager"):
            features = self._features(images)
            if not mean_cosine(features) <= _SAME_OUTPUT:
                parts = -(-len(images) // _EVALUATION_BATCH)
                update_bn([images[part::parts] for part in range(parts)], self._encoder)  # Each part mixes the slides.
                features = self._features(images)
        return {
            "batch_effect": batch_effect(features, batch.slide),
            "batch_effect_by_chance": batch_effect_by_chance(batch.slide),
            "feature_cosine": mean_cosine(features).item(),
        }

    def _features(self, images: torch.Tensor) -> torch.Tensor:
        self._encoder.eval()
        features = torch.cat([self._encoder.features(part) for part in images.split(_EVALUATION_BATCH)])
        self._encoder.train()
        return features

    def _sample_tiles(self, watched: Watch[Batch]) -> Batch:
        counts = self._access.counts
        slides = min(_EVALUATED_SLIDES, int(counts.any(axis=0).sum()))
        count = slides * min(_TILES_PER_SLIDE, max(2, int(counts.sum()) // (2 * slides)))
        sampler = TwoLevelSampler(slides, steps=1, rank=0, ranks=1)
        with closing(watched(self._access.batches(sampler, 0, count))) as batches:
            batch = next(batches)
        # The copy frees the GPU memory of the chunk that the images are a view of.
        return replace(batch, images=batch.images.to("cpu", copy=True))


class CollapseDetector:
    """Detects that a model gives all tiles the same output, from its projections in training or from its features."""

    def __init__(self, starts_collapsed: bool = False) -> None:
        """With `starts_collapsed`, a model has not collapsed before it has told tiles apart or had time to learn."""
        self._starts_collapsed = starts_collapsed
        self._cosines = deque[float](maxlen=_COLLAPSE_STEPS)
        self._has_told_tiles_apart = False

    def update(self, step: int, metrics: StepMetrics) -> bool:
        """Return whether the model has collapsed. This is never true in the first few steps."""
        self._cosines.append(metrics["cosine"])
        self._has_told_tiles_apart |= metrics["cosine"] < _DIFFERENT_LOGITS
        should_have_learned = self._has_told_tiles_apart or step >= _STEPS_TO_LEARN
        if self._starts_collapsed and not should_have_learned:
            return False
        limit = _SAME_LOGITS if should_have_learned else _SAME_OUTPUT
        has_collapsed = min(self._cosines) > limit or metrics.get("feature_cosine", 0) > _SAME_OUTPUT
        return has_collapsed and step >= _COLLAPSE_STEPS


def batch_effect(features: torch.Tensor, slides: torch.Tensor) -> float:
    """Return the fraction of each tile's nearest neighbours, by cosine, that come from its own slide."""
    unit, slides = torch.nn.functional.normalize(features.double()), slides.to(features.device)
    similarity = (unit @ unit.T).fill_diagonal_(-torch.inf)
    nearest = similarity.topk(min(_NEIGHBOURS, len(unit) - 1)).indices
    return (slides[nearest] == slides[:, None]).double().mean().item()


def batch_effect_by_chance(slides: torch.Tensor) -> float:
    """Return the expected score of features that do not depend on the slide."""
    counts = slides.unique(return_counts=True)[1]
    return (counts * (counts - 1)).sum().item() / (len(slides) * (len(slides) - 1))
