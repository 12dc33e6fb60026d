"""End-to-end learning: each tile takes its patient's outcome, and a patient's outputs are their tiles' mean."""

from collections.abc import Iterable, Iterator

import torch

from ...core.errors import SlideError
from ...runs.feed import TileAppearance, TileFeed
from ...runs.run import Run
from ...stream.batches import Batch
from ...training.loop import StepInputs
from ..common.networks import TileNetwork
from ..common.supervised import default_learning_rate, input_size, on_device, tile_network, tile_outputs
from .neural_heads import Outcomes
from .neural_task import Task
from .settings import NeuralSettings


def network_for(run: Run, settings: NeuralSettings, start: torch.Tensor) -> tuple[TileNetwork, TileAppearance]:
    arch = settings.baseline_arch
    look = TileAppearance.of(run, settings.baseline_size or input_size(arch, run))
    return tile_network(arch, look.size, start, settings.is_pretrained, settings.baseline_weights), look


class _Group:
    def __init__(self, task: Task, patients: list[list[str]], look: TileAppearance) -> None:
        self.feed = TileFeed(task.pixels, dict.fromkeys(slide for own in patients for slide in own), look, task.device)
        self.slide_counts = torch.tensor([len(slides) for slides in patients], dtype=torch.int64)
        self.patient_of = torch.arange(len(patients)).repeat_interleave(self.slide_counts)


class OnTiles:
    """Validation sees a fixed sample of each slide's tiles. Tests see all."""

    def __init__(self, task: Task, start: torch.Tensor) -> None:
        settings, self._tiles, self._device = task.settings, task.settings.baseline_tiles, task.device
        self.network, look = network_for(task.pixels.run, settings, start)
        parts = task.train.slides, task.val.slides, task.test
        self._train, self._val, self._test = (_Group(task, patients, look) for patients in parts)
        is_pretrained = settings.is_pretrained
        self.rate = settings.baseline_learning_rate or default_learning_rate(is_pretrained)
        self._epochs = self._train.feed.epochs(self._tiles, settings.baseline_batch, task.seed)
        self._val_sample = self._val.feed.sample(self._tiles) if self._val.feed.slides else ()

    def epoch(self, known: Outcomes) -> Iterator[StepInputs]:
        # Slides are drawn evenly, and it is patients that should count alike.
        known = known._replace(weights=1 / self._train.slide_counts.to(self._device.memory))
        for batch in self._epochs:
            yield batch.images, *known.of(on_device(self._train.patient_of[batch.slide], self._device))

    def train_outputs(self) -> torch.Tensor:
        return self._means(self._train, self._train.feed.sample(self._tiles))

    def val_outputs(self) -> torch.Tensor:
        return self._means(self._val, self._val_sample)

    def test_outputs(self) -> torch.Tensor:
        return self._means(self._test, self._test.feed.every())

    def _means(self, group: _Group, batches: Iterable[Batch]) -> torch.Tensor:
        found = tile_outputs(self.network, batches, self._device)
        for slide_id, fault in group.feed.faults.items():
            raise SlideError(f"{slide_id}: {fault}")
        patients, count = group.patient_of[found.slide], len(group.slide_counts)
        totals = torch.zeros(count, found.values.shape[1], dtype=torch.float64)
        return totals.index_add(0, patients, found.values.double()) / patients.bincount(minlength=count)[:, None]
