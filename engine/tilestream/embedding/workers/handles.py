"""Where a worker runs: in a process of its own or in this one."""

import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from multiprocessing import Pipe

from .messages import Assignment, News, Task

SECONDS_TO_STOP = 8


class Host(ABC):
    """No method waits for the worker, except `close`."""

    @abstractmethod
    def ask(self, tasks: list[Task]) -> None:
        """Give it more slides, or none. Call it again only after an answer."""

    @abstractmethod
    def answer(self) -> News | None:
        """None until it comes. A worker that has died answers with a `crash`."""

    @abstractmethod
    def close(self, gently: bool) -> None: ...


class InProcess(Host):
    def __init__(self, assignment: Assignment) -> None:
        from .worker import Worker

        self._worker = Worker(assignment)

    def ask(self, tasks: list[Task]) -> None:
        self._news = self._worker.exchange(tasks)

    def answer(self) -> News:
        return self._news

    def close(self, gently: bool) -> None:
        self._worker.stop()


class OwnProcess(Host):
    """Not through `multiprocessing`, which would run the caller's script again."""

    def __init__(self, assignment: Assignment) -> None:
        self._connection, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            command = [sys.executable, "-P", "-m", __package__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )
        with suppress(OSError):
            self._connection.send(assignment)

    def ask(self, tasks: list[Task]) -> None:
        with suppress(OSError):  # the answer will say
            self._connection.send(tasks)

    def answer(self) -> News | None:
        try:
            return self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            self.close(gently=True)
            status = self._process.returncode or 0
            return News(
                crash=f"it died of {signal.Signals(-status).name}" if status < 0 else f"it exited with {status}"
            )

    def close(self, gently: bool) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_STOP * gently)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a stalled mount can outlast even this
            self._process.wait(1)
