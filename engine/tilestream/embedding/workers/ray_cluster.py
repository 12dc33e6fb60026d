"""Workers as actors on a Ray cluster."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import InputError, one_line
from ...core.threads import limit_cores
from .handles import SECONDS_TO_STOP, Host
from .messages import Assignment, News, Task


@dataclass(frozen=True)
class Room:
    """One worker's part of a node."""

    node: str
    cores: float
    gpus: float


class RayCluster:
    """It has rooms on each GPU or, if it has none, on each node."""

    def __init__(self, address: str, device: str, workers_a_device: int) -> None:
        try:
            import ray
        except ImportError as error:
            raise InputError("--ray needs Ray; install tilestream[ray]") from error
        self._is_callers = ray.is_initialized()
        try:
            ray.init(address, logging_level="error", ignore_reinit_error=True)
        except Exception as error:
            raise InputError(f"cannot reach Ray at {address} ({one_line(error)}); check `ray status`") from error
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        on_gpus = device != "cpu" and any(resources.get("GPU") for resources in nodes.values())
        gpus = math.floor(100 / workers_a_device) / 100 if on_gpus else 0
        self.device, self.rooms = "cuda" if on_gpus else device, list[Room]()
        for node, resources in nodes.items():
            workers = workers_a_device * int(resources.get("GPU", 0) if on_gpus else 1)
            if workers and resources.get("CPU"):
                self.rooms += [Room(node, resources["CPU"] / workers, gpus)] * workers

    def close(self) -> None:
        import ray

        if not self._is_callers:
            ray.shutdown()


class OnRay(Host):
    def __init__(self, assignment: Assignment, room: Room) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves little of the CPU, so that other jobs on a node do not keep it from starting.
        needs = {"num_cpus": min(1, math.floor(100 * room.cores) / 100), "num_gpus": room.gpus}
        actor = ray.remote(_Actor).options(**needs, scheduling_strategy=NodeAffinitySchedulingStrategy(room.node, True))
        self._actor: Any = actor.remote(assignment, Path.cwd(), int(room.cores))

    def ask(self, tasks: list[Task]) -> None:
        self._asked = self._actor.exchange.remote(tasks)

    def answer(self) -> News | None:
        import ray

        try:
            return ray.get(self._asked) if ray.wait([self._asked], timeout=0)[0] else None
        except ray.exceptions.RayError as error:
            return News(crash=one_line(getattr(error, "cause", None) or error))

    def close(self, gently: bool) -> None:
        import ray

        if gently:
            ray.wait([self._actor.stop.remote()], timeout=SECONDS_TO_STOP)
        ray.kill(self._actor)


class _Actor:
    def __init__(self, assignment: Assignment, folder: Path, cores: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores))  # Ray sets it to what was reserved
        with suppress(OSError):  # only relative paths need it
            os.chdir(folder)
        from .worker import Worker

        limit_cores(cores)
        self._worker = Worker(assignment)

    def exchange(self, tasks: list[Task]) -> News:
        return self._worker.exchange(tasks)

    def stop(self) -> None:
        self._worker.stop()
