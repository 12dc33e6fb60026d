"""Makes the idle threads of numerical libraries sleep soon.

By default they spin for 5 to 60 ms after each operation. On a shared machine they then take the core from the very
thread that they wait for. OpenCV's threads need no setting, because they spin for only a millisecond.
"""

import ctypes
import os
import sys
import threading
from functools import cache
from pathlib import Path

_OPENMP_SETTINGS = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}
# The longer spin covers the gap between two operations of a small training step, so it costs an idle machine nothing.
_SPINS_WHEN_IDLE, _SPINS_WHEN_BUSY = 10_000, 1000

_pytorch_missed_setting = False


def limit_spinning() -> None:
    """Each library reads its variable when it is loaded, so call this first. The user's own settings stay."""
    global _pytorch_missed_setting
    if not _OPENMP_SETTINGS & os.environ.keys():
        # PyTorch, Numba, scikit-learn and faiss use GNU's OpenMP on Linux, and LLVM's or Intel's elsewhere.
        os.environ.update(GOMP_SPINCOUNT=str(_SPINS_WHEN_BUSY if _is_busy() else _SPINS_WHEN_IDLE), KMP_BLOCKTIME="1")
        _pytorch_missed_setting = sys.platform == "linux" and "torch" in sys.modules
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # This means 2**18 processor cycles.


@cache
def limit_spinning_in_loaded_pytorch() -> None:
    """Call this before training on the CPU, in case the caller imported PyTorch before tilestream.

    GNU's OpenMP has no function that changes its spin count. But its manual says that the count drops to 100 when
    there are more OpenMP threads than CPUs, so this starts enough extra threads and leaves them asleep.
    So short a spin could slow an idle machine, which is therefore left as it is.
    """
    import torch

    if not _pytorch_missed_setting or torch.get_num_threads() == 1 or not _is_busy():
        return
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # This PyTorch was built with another OpenMP.
        return
    team_size, started = len(os.sched_getaffinity(0)) + 1, threading.Event()

    def keep_team() -> None:
        # A team needs a function to run, and lives as long as the thread that started it.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, team_size, 0)
        started.set()
        threading.Event().wait()

    threading.Thread(target=keep_team, name="tilestream-idle-openmp", daemon=True).start()
    started.wait()


def _is_busy(load_file: Path = Path("/proc/loadavg")) -> bool:
    """Whether other processes use a quarter of the CPUs, both now and over the last minute."""
    try:
        average, _, _, tasks, _ = load_file.read_text().split()
    except (OSError, ValueError):  # A container may replace the file with an empty one.
        return False
    cpus, others = os.cpu_count() or 1, int(tasks.split("/")[0]) - 1
    # A job that a scheduler has bound to some of the CPUs usually has them to itself.
    return len(os.sched_getaffinity(0)) == cpus and min(float(average), others) >= cpus / 4
