"""Takes steps until the last or a signal, and saves on a timer. All ranks decide everything together."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..core.devices import cudnn_benchmark
from ..core.errors import InputError, SlideError
from ..core.prefetch import prefetch
from ..core.tensor_files import Tensors
from .ranks import Ranks
from .stepper import Stepper

Metrics = dict[str, float]
StepInputs = Sequence[torch.Tensor]

_PATIENCE_SECONDS, _PATIENCE_WHEN_SIGNALLED = 600, 5


class DivergedError(InputError):
    """The loss or a weight is no longer a number."""


@dataclass(frozen=True)
class Schedule:
    """A half cosine down to zero. Many ranks multiply the rate, which then rises to that over the first steps."""

    steps: int
    rate: float
    ranks: int = 1
    warm_up: float = 0.05
    held: int = 0
    """The steps before the cosine starts."""

    def __call__(self, step: int) -> float:
        scale = 1 + (self.ranks - 1) * min(1, step / (self.warm_up * self.steps))
        angle = math.pi * max(0, step - self.held) / max(1, self.steps - self.held)
        return self.rate * scale * (1 + math.cos(angle)) / 2


@dataclass(frozen=True)
class Loop:
    stepper: Stepper
    schedule: Schedule
    seed: int
    save: Callable[[int, Tensors], object]
    """Called on every rank with the steps taken and the stepper's state."""
    save_seconds: float
    observe: Callable[[int, Metrics], object]
    """Called after each step with the steps taken, and the model's scalars averaged over the ranks."""

    def run(self, batches: Iterator[StepInputs], first: int = 0) -> tuple[int, int]:
        """The steps taken in all, and the signal that ended them early or 0.

        The last step is saved, also when the batches fail or stall on some rank, which then raises on all.
        """
        ranks, steps = self.stepper.ranks, self.schedule.steps
        with _caught_signals() as caught, cudnn_benchmark(), closing(_Feed(batches, caught)) as feed:
            inputs, saved_at = feed.next(), time.perf_counter()
            feed.raise_any(ranks)
            ended_at = saved_at
            for step in range(first, steps):
                # Dropout, so that a resumed job draws what this one would have.
                torch.manual_seed(np.random.SeedSequence([self.seed, ranks.rank, step]).generate_state(1)[0])
                with _Stopwatch(ranks.device.is_cuda) as watch:
                    outputs = self.stepper(inputs, self.schedule(step))
                inputs = feed.next() if step + 1 < steps else ()
                waiting = watch.idle_seconds()
                own = dict(zip(outputs, torch.stack(list(outputs.values())).tolist(), strict=True))
                seconds, ended_at = time.perf_counter() - ended_at, time.perf_counter()
                votes = {"stop": bool(caught or feed.error), "save": ended_at - saved_at >= self.save_seconds}
                metrics = ranks.mean(own | {"seconds": seconds, "waiting": waiting} | votes)
                must_stop, is_due = metrics.pop("stop"), metrics.pop("save")
                if not math.isfinite(metrics["loss"]):
                    raise _diverged(f"the loss is {metrics['loss']} at step {step + 1}")
                self.observe(step + 1, metrics | {"learning_rate": self.schedule(step)})
                if must_stop or is_due or step + 1 == steps:
                    self._save(step + 1)
                    saved_at = time.perf_counter()
                if must_stop and step + 1 < steps:
                    feed.raise_any(ranks, f"; step {step + 1} is saved")
                    return step + 1, caught[0] if caught else signal.SIGTERM
        return steps, 0

    def _save(self, taken: int) -> None:
        state = self.stepper.state()
        if not all(self.stepper.ranks.gather(all(value.isfinite().all() for value in state.values()))):
            raise _diverged(f"the weights are not finite after step {taken}")
        self.save(taken, state)


def _diverged(cause: str) -> DivergedError:
    return DivergedError(f"{cause}, and no checkpoint was touched; lower --learning-rate, or raise --precision")


class _Feed:
    """Draws batches in a thread of its own, so that a read that hangs cannot keep the loop from saving."""

    def __init__(self, batches: Iterator[StepInputs], caught: list[int]) -> None:
        self._batches, self._caught = prefetch(lambda _, inputs: inputs, batches, 1, self._lose_patience), caught
        self.error = ""

    def next(self) -> StepInputs:
        """Nothing, if there is an `error`."""
        self._asked_at = time.perf_counter()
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

    def _lose_patience(self) -> None:
        waited = time.perf_counter() - self._asked_at
        if waited > (_PATIENCE_WHEN_SIGNALLED if self._caught else _PATIENCE_SECONDS):
            raise SlideError(f"no batch has come for {waited:.0f} s; check the slides' storage")


class _Stopwatch:
    """Times a step on its device, which goes on working while the host fetches the next batch."""

    def __init__(self, is_cuda: bool) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if is_cuda else 0)]

    def __enter__(self) -> "_Stopwatch":
        self._started = time.perf_counter()
        for event in self._events[:1]:
            event.record()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = time.perf_counter()
        for event in self._events[1:]:
            event.record()

    def idle_seconds(self) -> float:
        """How long ago the device finished. Waits until it has."""
        now = time.perf_counter()
        if self._events:
            self._events[1].synchronize()
            self._ended = max(self._ended, self._started + self._events[0].elapsed_time(self._events[1]) / 1000)
        return max(0.0, now - self._ended)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """A scheduler's SIGTERM and Ctrl-C only ask for a stop. Under torchrun each may arrive twice."""
    caught: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
