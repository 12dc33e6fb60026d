"""Makes and stores the tiles or features of the slides that it is given, on one device."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from ...core.devices import Device, resolve_device
from ...core.errors import InputError
from ...encoders.encoder import Encoder
from ...runs.writer import RunWriter, cannot_write
from ..stream_config import adapt_to_encoder, make_stream_config, stored_settings
from .messages import Assignment, News, Ready, Task
from .pipeline import Line, Outlet
from .recorder import Recorder

_SECONDS_TO_STOP = 5


class Worker:
    """All its work is in threads, so `exchange` answers at once whatever they are stuck on."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._news, self._lock = assignment, News(), threading.Lock()
        self._lines: list[Line] = []
        self._threads: list[threading.Thread] = []
        self._start(self._set_up)

    def exchange(self, tasks: list[Task]) -> News:
        for task in tasks:
            for line in self._lines:
                line.offer(task)
        with self._lock:
            news, self._news = self._news, News()
        return news

    def stop(self) -> None:
        """Publishes the slides that have ended, and removes the files of those that have not."""
        for line in self._lines:
            line.stop()
        for thread in self._threads[1:]:
            thread.join(_SECONDS_TO_STOP)

    def _set_up(self) -> None:
        assignment, device = self._assignment, resolve_device(self._assignment.device)
        # All first, so that bad input is refused before any weights are fetched.
        recipes = [make_stream_config(target.tiles, device, assignment.coords_from) for target in assignment.targets]
        groups, runs = defaultdict(list), []
        for number, (target, config) in enumerate(zip(assignment.targets, recipes, strict=True)):
            encoder, described, batch_size = None, None, assignment.batch_size or max(1, 256**3 // config.size**2)
            if target.model:
                with _on(device):
                    encoder = Encoder(target.model, device)
                    config = adapt_to_encoder(config, encoder)
                    batch_size = assignment.batch_size or encoder.batch_size(config.settings.size)
                    blank = torch.zeros((1, config.size, config.size, 3), dtype=torch.uint8, device=device.memory)
                    described = encoder.describe(config.settings.size) | {"width": encoder(blank, batch_size).shape[1]}
            runs.append((stored_settings(config) | {"images": target.images}, described))
            try:
                writer = RunWriter(target.out, *runs[-1], assignment.is_first, assignment.redone)
            except OSError as error:
                raise cannot_write(target.out, error) from error
            recorder = Recorder(writer, encoder.precision if encoder else None, self._fail)
            pixels = config.settings, config.target, config.size, config.filter
            groups[repr(pixels)].append((config, Outlet(number, encoder, batch_size, recorder)))

        turn, sharing = threading.Lock(), len(groups) * assignment.workers_a_device
        for group in groups.values():
            config = replace(group[0][0], draws_masks=True, streams_on_device=sharing)
            self._lines.append(line := Line(config, [outlet for _, outlet in group], self._tell, turn))
            self._start(line.run, device)
        self._tell(News(ready=Ready(runs, torch.cuda.device_count() if device.is_cuda else 0, len(groups))))

    def _start(self, work: Callable[[], None], device: Device | None = None) -> None:
        def guarded() -> None:
            try:
                with _on(device):
                    work()
            except BaseException as error:
                self._fail(error)

        self._threads.append(threading.Thread(target=guarded, daemon=True, name="tilestream-worker"))
        self._threads[-1].start()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, InputError):
            # One card's lack of memory is no reason to stop the others.
            is_devices = isinstance(error.__cause__, torch.OutOfMemoryError)
            self._tell(News(crash=str(error)) if is_devices else News(refusal=str(error)))
        elif "out of memory" in str(error):
            self._tell(News(crash="the GPU is out of memory; lower --batch-size, or free the card"))
        else:
            last = traceback.extract_tb(error.__traceback__)[-1]
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            self._tell(News(crash=f"{cause}, at {Path(last.filename).name}:{last.lineno}"))

    def _tell(self, news: News) -> None:
        with self._lock:
            for name, value in vars(news).items():
                so_far = getattr(self._news, name)
                setattr(self._news, name, so_far + value if isinstance(value, list | int) else so_far or value)


def workers_on_this_machine(assignment: Assignment) -> int:
    has_one_each = assignment.every_gpu_has_one and assignment.device != "cpu"
    return assignment.workers_a_device * max(1, has_one_each and torch.cuda.device_count())


def _on(device: Device | None) -> torch.cuda.device | nullcontext[None]:
    return torch.cuda.device(device.memory) if device and device.is_cuda else nullcontext()
