"""Makes and stores the tiles or features of the slides that it is given, on one device."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...core.devices import CPU, Device, gpu_count, resolve_device
from ...core.errors import InputError
from ...encoders.encoder import Encoder
from ...runs.writer import RunWriter, cannot_write
from ...stream.plan import StreamConfig
from ..stream_config import adapt_to_encoder, make_stream_config, stored_settings
from .messages import SlideTask, WorkerConfig, WorkerInfo, WorkerUpdate
from .output import AsyncRunWriter
from .pipeline import EmbedPipeline, PipelineOutput

_SECONDS_TO_STOP = 5
_PIXELS_PER_BATCH_WITHOUT_ENCODER = 256**3


class Worker:
    """All its work is done in threads, so `exchange` answers at once even if they hang."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._update, self._lock = config, WorkerUpdate(), threading.Lock()
        self._pipelines: list[EmbedPipeline] = []
        self._threads: list[threading.Thread] = []
        self._start_thread(self._set_up, CPU)

    def exchange(self, tasks: list[SlideTask]) -> WorkerUpdate:
        """Take more slides, and return what has happened since the previous call."""
        for task in tasks:
            for pipeline in self._pipelines:
                pipeline.submit(task)
        with self._lock:
            update, self._update = self._update, WorkerUpdate()
        return update

    def stop(self) -> None:
        """Publish the slides that have ended, and remove the files of those that have not."""
        for pipeline in self._pipelines:
            pipeline.stop()
        for thread in self._threads[1:]:
            thread.join(_SECONDS_TO_STOP)

    def _set_up(self) -> None:
        config, device = self._config, resolve_device(self._config.device)
        # All streams are configured first, so that bad input is refused before any weights are downloaded.
        streams = [make_stream_config(spec.tiles, device, config.coords_from) for spec in config.runs]
        groups, runs = defaultdict(list), []
        for run_index, requested in enumerate(streams):
            stream, output, stored = self._open_run(run_index, requested)
            runs.append(stored)
            groups[repr((stream.settings, stream.target, stream.size, stream.filter))].append((stream, output))

        device_lock, streams_on_device = threading.Lock(), len(groups) * config.workers_per_device
        for group in groups.values():
            stream = replace(group[0][0], draws_masks=True, streams_on_device=streams_on_device)
            pipeline = EmbedPipeline(stream, [output for _, output in group], self._add_update, device_lock)
            self._pipelines.append(pipeline)
            self._start_thread(pipeline.run, device)
        self._add_update(WorkerUpdate(ready=WorkerInfo(runs, device.choose(gpu=gpu_count(), cpu=0), len(groups))))

    def _open_run(
        self, run_index: int, stream: StreamConfig
    ) -> tuple[StreamConfig, PipelineOutput, tuple[dict[str, Any], dict[str, Any] | None]]:
        """Load a run's encoder and open its folder. Return its stream, its output, and what the run records."""
        config, spec, device = self._config, self._config.runs[run_index], stream.device
        encoder, description = None, None
        batch_size = config.batch_size or max(1, _PIXELS_PER_BATCH_WITHOUT_ENCODER // stream.size**2)
        if spec.model:
            with device.selected():
                encoder = Encoder(spec.model, device)
                stream = adapt_to_encoder(stream, encoder)
                batch_size = config.batch_size or encoder.batch_size(stream.settings.size)
                blank = torch.zeros((1, stream.size, stream.size, 3), dtype=torch.uint8, device=device.memory)
                description = encoder.describe(stream.settings.size) | {"width": encoder(blank, batch_size).shape[1]}
        settings = stored_settings(stream) | {"images": spec.images}
        try:
            writer = RunWriter(spec.out, settings, description, config.is_first, config.redone)
        except OSError as error:
            raise cannot_write(spec.out, error) from error
        sink = AsyncRunWriter(writer, encoder.precision if encoder else None, self._fail)
        return stream, PipelineOutput(run_index, encoder, batch_size, sink), (settings, description)

    def _start_thread(self, work: Callable[[], None], device: Device) -> None:
        def guarded() -> None:
            try:
                with device.selected():
                    work()
            except BaseException as error:
                self._fail(error)

        self._threads.append(threading.Thread(target=guarded, daemon=True, name="tilestream-worker"))
        self._threads[-1].start()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, InputError):
            # One GPU's lack of memory is no reason to stop the others.
            is_out_of_memory = isinstance(error.__cause__, torch.OutOfMemoryError)
            self._add_update(WorkerUpdate(crash=str(error)) if is_out_of_memory else WorkerUpdate(refusal=str(error)))
        elif "out of memory" in str(error):
            self._add_update(WorkerUpdate(crash="the GPU is out of memory; lower --batch-size, or free the GPU"))
        else:
            last = traceback.extract_tb(error.__traceback__)[-1]
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            self._add_update(WorkerUpdate(crash=f"{cause}, at {Path(last.filename).name}:{last.lineno}"))

    def _add_update(self, update: WorkerUpdate) -> None:
        with self._lock:
            self._update.add(update)


def workers_on_this_machine(config: WorkerConfig) -> int:
    devices = gpu_count() if config.uses_every_gpu and config.device != "cpu" else 1
    return config.workers_per_device * max(1, devices)
