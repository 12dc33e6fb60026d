"""Makes and stores the tiles or features of the slides that it is given, on one device."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ...core.devices import CPU, Device, gpu_count, resolve_device
from ...core.errors import InputError
from ...core.gpu_support import survey_gpus
from ...runs.writer import RunWriter, cannot_write
from ...storage.shared_reads import SharedReads
from ..stream_config import PreparedRun, make_stream_config, prepare_run
from .messages import SlideTask, WorkerConfig, WorkerInfo, WorkerUpdate
from .output import AsyncRunWriter
from .pipeline import EmbedPipeline, PipelineOutput

_SECONDS_TO_STOP = 5


class Worker:
    """All its work is done in threads, so `exchange` answers at once even if they hang."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._update, self._lock = config, WorkerUpdate(), threading.Lock()
        self._pipelines: list[EmbedPipeline] = []
        self._threads: list[threading.Thread] = []
        self._resources = ExitStack()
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
        self._resources.close()

    def _set_up(self) -> None:
        config, device = self._config, resolve_device(self._config.device, warn=self._config.is_first)
        # All streams are configured first, so that bad input is refused before any weights are downloaded.
        streams = [make_stream_config(spec.tiles, device, config.coords_from, config.min_focus) for spec in config.runs]
        groups, runs = defaultdict(list), []
        for run_index, requested in enumerate(streams):
            run = prepare_run(config.runs[run_index], requested, config.batch_size)
            runs.append((run.settings, run.description))
            groups[run.stream_key].append((run.stream, self._open_run(run_index, run)))

        device_lock, streams_on_device = threading.Lock(), len(groups) * config.workers_per_device
        if len(groups) > 1:  # Each stream would otherwise fetch a remote slide for itself.
            self._resources.enter_context(SharedReads())
        for group in groups.values():
            stream = replace(group[0][0], draws_masks=True, streams_on_device=streams_on_device)
            pipeline = EmbedPipeline(stream, [output for _, output in group], self._add_update, device_lock)
            self._pipelines.append(pipeline)
            self._start_thread(pipeline.run, device)
        self._add_update(
            WorkerUpdate(ready=WorkerInfo(runs, survey_gpus().usable if device.is_cuda else [], len(groups)))
        )

    def _open_run(self, run_index: int, run: PreparedRun) -> PipelineOutput:
        config, out = self._config, self._config.runs[run_index].out
        try:
            writer = RunWriter(out, run.settings, run.description, config.is_first, config.redone)
        except OSError as error:
            raise cannot_write(out, error) from error
        sink = AsyncRunWriter(writer, run.encoder.precision if run.encoder else None, self._fail)
        return PipelineOutput(run_index, run.encoder, run.batch_size, sink)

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
