"""Which workers a job has. The first comes alone: it checks the input, fetches the weights and counts the GPUs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...core.errors import InputError
from ..settings import WorkerSettings
from .handles import Host, InProcess, OwnProcess
from .messages import Assignment
from .ray_cluster import OnRay, RayCluster

Hire = Callable[[], Host]


class Crew:
    def __init__(self, assignment: Assignment, settings: WorkerSettings) -> None:
        self._each = settings.workers
        self._cluster = RayCluster(settings.ray, assignment.device, settings.workers) if settings.ray else None
        self._assignment = replace(
            assignment,
            device=self._cluster.device if self._cluster else assignment.device,
            workers_a_device=max(1, settings.workers),
            every_gpu_has_one=":" not in assignment.device,
        )
        if self._cluster and not self._cluster.rooms:
            self.close()
            raise InputError(f"the Ray cluster at {settings.ray} has no worker nodes; start some")

    def first(self) -> Hire:
        return self._hires(replace(self._assignment, is_first=True), gpus=0)[0]

    def members(self, gpus: int) -> list[Hire]:
        """How to start each worker, and to start it again. The first is among them."""
        return self._hires(self._assignment, gpus)

    def _hires(self, assignment: Assignment, gpus: int) -> list[Hire]:
        if self._cluster:
            return [partial(OnRay, assignment, room) for room in self._cluster.rooms]
        if not self._each:
            return [partial(InProcess, assignment)]
        devices = [f"cuda:{index}" for index in range(gpus * assignment.every_gpu_has_one)] or [assignment.device]
        return [partial(OwnProcess, replace(assignment, device=device)) for device in devices * self._each]

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
