"""Trains until the last step or a signal, and saves at intervals. All ranks stop and save at the same step."""

import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np
import torch

from ..core.devices import DeviceTimer, cudnn_benchmark
from ..core.errors import InputError, SlideError
from ..core.prefetch import prefetch
from ..core.tensor_files import Tensors
from .ranks import Ranks
from .stepper import Stepper

T = TypeVar("T")

StepMetrics = dict[str, float]
StepInputs = Sequence[torch.Tensor]
Watch = Callable[[Iterator[T]], Generator[T, None, None]]
"""The type of `TrainingLoop.watched`."""

_TIMEOUT_SECONDS, _TIMEOUT_AFTER_SIGNAL = 600, 5


class DivergedError(InputError):
    """The loss or a weight is no longer finite."""


class Schedule(Protocol):
    """Gives the learning rate of each step. Steps are counted from 0."""

    @property
    def steps(self) -> int: ...

    def __call__(self, step: int) -> float: ...


@dataclass(frozen=True)
class CosineSchedule:
    """Cosine decay to zero. With several ranks, the rate warms up to `ranks` times its value."""

    steps: int
    rate: float
    ranks: int = 1
    warm_up: float = 0.05
    held: int = 0
    """The number of steps before the decay starts."""

    def __call__(self, step: int) -> float:
        scale = 1 + (self.ranks - 1) * min(1, step / (self.warm_up * self.steps))
        angle = math.pi * max(0, step - self.held) / max(1, self.steps - self.held)
        return self.rate * scale * (1 + math.cos(angle)) / 2


@dataclass(frozen=True)
class TrainingLoop:
    stepper: Stepper
    schedule: Schedule
    seed: int
    save: Callable[[int, Tensors], object]
    """It is called on every rank with the number of finished steps and the stepper's state."""
    save_seconds: float
    observe: Callable[[int, StepMetrics], object]
    """It is called after each step with the number of finished steps and the metrics, averaged over the ranks."""
    save_every: int | None = None
    """Also save whenever the number of finished steps is a multiple of this."""
    before_step: Callable[[int], object] = lambda _: None
    """It is called with the number of finished steps, to set scheduled values other than the learning rate."""
    after_save: Callable[[], object] = lambda: None
    """It is called after each save, unless the job must stop."""
    _signals: list[int] = field(default_factory=list, init=False)

    def run(self, batches: Iterator[StepInputs], first: int = 0) -> tuple[int, int]:
        """Return the number of finished steps, and the signal that stopped the training early or 0.

        The last step is always saved. If the batches fail or stall on one rank, every rank then raises an error.
        """
        ranks, steps, caught = self.stepper.ranks, self.schedule.steps, self._signals
        with _caught_signals(caught), cudnn_benchmark(), closing(_BatchReader(self.watched(batches))) as reader:
            inputs, saved_at = reader.next(), time.perf_counter()
            reader.raise_any(ranks)
            ended_at = saved_at
            for step in range(first, steps):
                # Seeding each step gives a resumed job the same dropout.
                torch.manual_seed(np.random.SeedSequence([self.seed, ranks.rank, step]).generate_state(1)[0])
                self.before_step(step)
                with DeviceTimer(ranks.device) as timer:
                    outputs = self.stepper(inputs, self.schedule(step))
                inputs = reader.next() if step + 1 < steps else ()
                waiting = timer.idle_seconds()
                own = dict(zip(outputs, torch.stack(list(outputs.values())).tolist(), strict=True))
                seconds, ended_at = time.perf_counter() - ended_at, time.perf_counter()
                votes = {"stop": bool(caught or reader.error), "save": ended_at - saved_at >= self.save_seconds}
                metrics = ranks.mean(own | {"seconds": seconds, "waiting": waiting} | votes)
                must_stop, is_due = metrics.pop("stop"), metrics.pop("save")
                if not math.isfinite(metrics["loss"]):
                    raise _diverged(f"the loss is {metrics['loss']} at step {step + 1}")
                self.observe(step + 1, metrics | {"learning_rate": self.schedule(step)})
                is_multiple = self.save_every and (step + 1) % self.save_every == 0
                if must_stop or is_due or is_multiple or step + 1 == steps:
                    self._save(step + 1)
                    if not must_stop:
                        self.after_save()
                    saved_at = ended_at = time.perf_counter()
                if must_stop and step + 1 < steps:
                    if not any(ranks.gather(bool(caught))):
                        reader.raise_any(ranks, f"; step {step + 1} is saved")
                    return step + 1, caught[0] if caught else signal.SIGTERM
        return steps, 0

    def watched(self, batches: Iterator[T]) -> Generator[T, None, None]:
        """Read batches in a separate thread, and raise `SlideError` if they stall.

        The callbacks must read through this too, or a read that hangs would keep a signal from saving the job.
        """
        asked_at = time.perf_counter()
        read = prefetch(lambda _, batch: batch, batches, 1, lambda: _check_timeout(asked_at, self._signals))
        with closing(read):
            for batch in read:
                yield batch
                asked_at = time.perf_counter()

    def _save(self, taken: int) -> None:
        state = self.stepper.state()
        if not all(self.stepper.ranks.gather(all(value.isfinite().all() for value in state.values()))):
            raise _diverged(f"the weights are not finite after step {taken}")
        self.save(taken, state)


def _diverged(cause: str) -> DivergedError:
    return DivergedError(f"{cause}, so this step was not saved; lower --learning-rate, or use a higher --precision")


class _BatchReader:
    """Keeps a rank's read error until all ranks can raise it together."""

    def __init__(self, batches: Generator[StepInputs, None, None]) -> None:
        self._batches, self.error = batches, ""

    def next(self) -> StepInputs:
        """Return the next batch. If reading fails, set `error` and return no inputs."""
        try:
            return next(self._batches)
        except SlideError as error:
            self.error = str(error)
            return ()

    def raise_any(self, ranks: Ranks, addition: str = "") -> None:
        for error in ranks.gather(self.error):
            if error:
                raise InputError(f"{error}{addition}")

    def close(self) -> None:
        self._batches.close()


def _check_timeout(asked_at: float, caught: list[int]) -> None:
    waited = time.perf_counter() - asked_at
    if waited > (_TIMEOUT_AFTER_SIGNAL if caught else _TIMEOUT_SECONDS):
        raise SlideError(f"no batch has arrived for {waited:.0f} s; check the slides' storage")


@contextmanager
def _caught_signals(caught: list[int]) -> Iterator[None]:
    """Record SIGTERM and Ctrl-C instead of ending the process. Under torchrun each may arrive twice."""
    caught.clear()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
