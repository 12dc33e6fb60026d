"""The pools of threads that read, decode and crop on the CPU."""

import math
import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from .daemon_pool import submit
from .errors import InputError

T = TypeVar("T")

CORES_VARIABLE = "TILESTREAM_CORES"

# Network storage is fast only with many reads under way, however few the cores.
_READING_THREADS = 32


def core_count() -> int:
    """The cores for this process, given its affinity, its container's quota and the node's other workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = math.ceil(min(allowed, _quota()) / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    stated = os.environ.get(CORES_VARIABLE) or str(own)
    if not stated.isdecimal():
        raise InputError(f"{CORES_VARIABLE} is {stated!r}; set it to a whole number")
    return max(1, min(own, int(stated)))


def limit_cores(cores: int) -> None:
    """Limit this process's threads. PyTorch and OpenCV would count the machine's cores, even in a container."""
    import cv2
    import torch

    os.environ[CORES_VARIABLE] = str(max(1, cores))
    torch.set_num_threads(min(torch.get_num_threads(), core_count()))
    cv2.setNumThreads(core_count())


@cache
def _quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """The least that any control group above this process allows, in cores."""
    quotas = [math.inf]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(
                    int, " ".join((root / controllers / group / each).read_text() for each in names).split()
                )
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def run_in_threads(count: int, work: Callable[[int, int], object]) -> None:
    """Call `work(start, stop)` over `range(count)` on all cores. `work` must not call this itself."""
    _run_slices(count, work, 4 * core_count(), "tilestream", core_count())


def run_in_io_threads(count: int, work: Callable[[int, int], T], slices: int) -> list[T]:
    """Like `run_in_threads`, for work that waits on storage."""
    return _run_slices(count, work, slices, "tilestream-read", _READING_THREADS)


def _run_slices(count: int, work: Callable[[int, int], T], slices: int, pool: str, threads: int) -> list[T]:
    if min(count, slices) == 1:
        return [work(0, count)]
    step = max(1, -(-count // slices))
    futures = [submit(pool, threads, partial(work, start, min(start + step, count))) for start in range(0, count, step)]
    wait(futures)
    return [future.result() for future in futures]
