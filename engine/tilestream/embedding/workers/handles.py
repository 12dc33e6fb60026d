"""The supervisor's handles on its workers, which run in this process, in a subprocess or on a Ray cluster."""

import math
import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...core.errors import InputError, one_line
from ...core.extras import install_command
from ...core.threads import limit_cores
from .messages import SlideTask, WorkerConfig, WorkerUpdate

SECONDS_TO_STOP = 8


class WorkerHandle(ABC):
    """No method waits for the worker, except `close`."""

    @abstractmethod
    def send(self, tasks: list[SlideTask]) -> None:
        """Give the worker more slides, or none. Call this again only after `receive` has returned an update."""

    @abstractmethod
    def receive(self) -> WorkerUpdate | None:
        """Return the worker's update, or None if it has not come yet. A dead worker's update has a `crash`."""

    @abstractmethod
    def close(self, gracefully: bool) -> None: ...


class InProcessHandle(WorkerHandle):
    def __init__(self, config: WorkerConfig) -> None:
        from .worker import Worker

        self._worker = Worker(config)

    def send(self, tasks: list[SlideTask]) -> None:
        self._update = self._worker.exchange(tasks)

    def receive(self) -> WorkerUpdate:
        return self._update

    def close(self, gracefully: bool) -> None:
        self._worker.stop()


class SubprocessHandle(WorkerHandle):
    """This does not use `multiprocessing`, which would run the caller's script again."""

    def __init__(self, config: WorkerConfig) -> None:
        self._connection, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            command = [sys.executable, "-P", "-m", __package__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )
        with suppress(OSError):
            self._connection.send(config)

    def send(self, tasks: list[SlideTask]) -> None:
        with suppress(OSError):  # `receive` reports a dead worker.
            self._connection.send(tasks)

    def receive(self) -> WorkerUpdate | None:
        try:
            return self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            self.close(gracefully=True)
            status = self._process.returncode or 0
            return WorkerUpdate(
                crash=f"it was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"it exited with status {status}"
            )

    def close(self, gracefully: bool) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_STOP if gracefully else 0)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that waits for a stalled mount can survive SIGKILL.
            self._process.wait(1)


@dataclass(frozen=True)
class NodeResources:
    """One worker's part of a Ray node."""

    node: str
    cores: float
    gpus: float


class RayCluster:
    """A connection to Ray. `slots` has `workers_per_device` entries for each GPU or, without GPUs, for each node."""

    def __init__(self, address: str, device: str, workers_per_device: int) -> None:
        from unittest.mock import patch

        try:
            import ray
        except ImportError as error:
            raise InputError(f"--ray needs Ray; run {install_command('ray')}") from error
        self._was_initialised = ray.is_initialized()
        try:
            # Ray would show the command line, with its signed URLs, to every user of the cluster. It has no option
            # for this, so a private function is replaced. A release without that function or module still connects.
            utilities = sys.modules.get("ray._private.utils") or SimpleNamespace()
            with patch.object(utilities, "get_entrypoint_name", lambda: "tilestream", create=True):
                ray.init(address, logging_level="error", ignore_reinit_error=True)
        except Exception as error:
            raise InputError(f"cannot reach Ray at {address} ({one_line(error)}); check `ray status`") from error
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        on_gpus = device != "cpu" and any(resources.get("GPU") for resources in nodes.values())
        gpus = math.floor(100 / workers_per_device) / 100 if on_gpus else 0
        self.device, self.slots = "cuda" if on_gpus else device, list[NodeResources]()
        for node, resources in nodes.items():
            workers = workers_per_device * int(resources.get("GPU", 0) if on_gpus else 1)
            if workers and resources.get("CPU"):
                self.slots += [NodeResources(node, resources["CPU"] / workers, gpus)] * workers

    def close(self) -> None:
        import ray

        if not self._was_initialised:
            ray.shutdown()


class RayHandle(WorkerHandle):
    def __init__(self, config: WorkerConfig, resources: NodeResources) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves little of the CPU, so that other jobs on a node do not keep it from starting.
        needs = {"num_cpus": min(1, math.floor(100 * resources.cores) / 100), "num_gpus": resources.gpus}
        actor = ray.remote(_Actor).options(
            **needs, scheduling_strategy=NodeAffinitySchedulingStrategy(resources.node, True)
        )
        self._actor: Any = actor.remote(config, Path.cwd(), int(resources.cores))

    def send(self, tasks: list[SlideTask]) -> None:
        self._pending = self._actor.exchange.remote(tasks)

    def receive(self) -> WorkerUpdate | None:
        import ray

        try:
            return ray.get(self._pending) if ray.wait([self._pending], timeout=0)[0] else None
        except ray.exceptions.RayError as error:
            return WorkerUpdate(crash=one_line(getattr(error, "cause", None) or error))

    def close(self, gracefully: bool) -> None:
        import ray

        if gracefully:
            ray.wait([self._actor.stop.remote()], timeout=SECONDS_TO_STOP)
        ray.kill(self._actor)


class _Actor:
    def __init__(self, config: WorkerConfig, folder: Path, cores: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores))  # Ray sets it to the cores that were reserved.
        with suppress(OSError):  # Only relative paths need the folder.
            os.chdir(folder)
        from .worker import Worker

        limit_cores(cores)
        self._worker = Worker(config)

    def exchange(self, tasks: list[SlideTask]) -> WorkerUpdate:
        return self._worker.exchange(tasks)

    def stop(self) -> None:
        self._worker.stop()
