"""Decides which workers a job has.

The first worker starts alone, because it checks the input, downloads the weights and counts the GPUs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...core.errors import InputError
from ..settings import WorkerSettings
from .handles import InProcessHandle, RayCluster, RayHandle, SubprocessHandle, WorkerHandle
from .messages import WorkerConfig

WorkerFactory = Callable[[], WorkerHandle]


class WorkerPool:
    def __init__(self, config: WorkerConfig, settings: WorkerSettings) -> None:
        self._workers_per_device = settings.workers
        self._cluster = RayCluster(settings.ray, config.device, settings.workers) if settings.ray else None
        self._config = replace(
            config,
            device=self._cluster.device if self._cluster else config.device,
            workers_per_device=max(1, settings.workers),
            uses_every_gpu=":" not in config.device,
        )
        if self._cluster and not self._cluster.slots:
            self.close()
            raise InputError(f"the Ray cluster at {settings.ray} has no worker nodes; start some")

    def first(self) -> WorkerFactory:
        return self._factories(replace(self._config, is_first=True), gpus=[])[0]

    def members(self, gpus: list[int]) -> list[WorkerFactory]:
        """Return a function for each worker, including the first, that starts or restarts it."""
        return self._factories(self._config, gpus)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()

    def _factories(self, config: WorkerConfig, gpus: list[int]) -> list[WorkerFactory]:
        if self._cluster:
            return [partial(RayHandle, config, slot) for slot in self._cluster.slots]
        if not self._workers_per_device:
            return [partial(InProcessHandle, config)]
        devices = [f"cuda:{index}" for index in gpus] if gpus and config.uses_every_gpu else [config.device]
        return [partial(SubprocessHandle, replace(config, device=each)) for each in devices * self._workers_per_device]
