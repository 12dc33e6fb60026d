"""Multiple-instance learning: attention over the embeddings of all a patient's slides."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ...core.errors import InputError
from ...training.loop import StepInputs
from ..common.networks import BagNetwork
from ..common.supervised import default_learning_rate
from .neural_heads import Outcomes
from .neural_task import Task

_BAGS_HELD = 4
_LEAST_STEPS_AN_EPOCH = 8
_EXAMPLES = 1 << 15


class OnBags:
    """Training and validation hold a few bags' worth of each patient's tiles on the device. Tests see all."""

    def __init__(self, task: Task, start: torch.Tensor) -> None:
        self._task, self._device, settings = task, task.device.memory, task.settings
        rng, most = np.random.default_rng(task.seed), _BAGS_HELD * settings.baseline_bag

        def held(slides: list[str]) -> torch.Tensor:
            bag = self._bag(slides)
            return bag[rng.choice(len(bag), most, replace=False)] if len(bag) > most else bag

        bags = [held(slides) for slides in task.train.slides]
        self._sizes, self._rows = [len(bag) for bag in bags], torch.cat(bags).to(self._device)
        self._val = [held(slides).to(self._device) for slides in task.val.slides]
        self.network = BagNetwork(self._rows[:: 1 + len(self._rows) // _EXAMPLES], start)
        self.rate = settings.baseline_learning_rate or default_learning_rate(is_pretrained=False)

    def epoch(self, known: Outcomes) -> Iterator[StepInputs]:
        """Tiles are drawn with replacement, so that every step has one shape."""
        count, sizes = len(self._sizes), torch.tensor(self._sizes, device=self._device)
        batch, starts = min(self._task.settings.baseline_batch, count), sizes.cumsum(0) - sizes
        shape = batch, min(self._task.settings.baseline_bag, max(self._sizes))
        for _ in range(max(_LEAST_STEPS_AN_EPOCH, -(-count // batch))):
            patients = torch.randperm(count, device=self._device)[:batch]
            tiles = torch.randint(1 << 62, shape, device=self._device) % sizes[patients, None]
            yield self._rows[starts[patients, None] + tiles], *known.of(patients)

    def train_outputs(self) -> torch.Tensor:
        return self._outputs(self._rows.split(self._sizes))

    def val_outputs(self) -> torch.Tensor:
        return self._outputs(self._val)

    def test_outputs(self) -> torch.Tensor:
        return self._outputs(self._bag(slides).to(self._device) for slides in self._task.test)

    @torch.no_grad()
    def _outputs(self, bags: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([self.network(bag[None]) for bag in bags]).cpu()

    def _bag(self, slides: list[str]) -> torch.Tensor:
        bag = torch.cat([torch.from_numpy(self._task.pixels.run.features(slide)) for slide in slides])
        if not bag.isfinite().all():
            raise InputError(f"{', '.join(slides)} has features that are not finite; embed it again")
        return bag
