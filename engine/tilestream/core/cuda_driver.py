"""Asks NVIDIA's driver what this machine has, and chooses the extra that suits it.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import ctypes
from dataclasses import dataclass

Capability = tuple[int, int]

# The oldest GPUs that PyTorch's wheels on PyPI support, by CUDA version.
OLDEST_CAPABILITY = {12: (7, 0), 13: (7, 5)}

# These results of cuInit mean that there is no GPU: the library is a stub, or no device is visible.
_NO_GPU = 34, 100
_CAPABILITY_ATTRIBUTES = 75, 76


@dataclass(frozen=True)
class Driver:
    cuda: int
    """The newest major version of CUDA that it runs, or 0 if there is no driver."""
    capabilities: tuple[Capability, ...] = ()
    """The compute capability of each visible GPU."""
    error: int = 0
    """CUDA's error code, if the driver cannot start."""

    @property
    def best_cuda(self) -> int:
        """The newest version of CUDA that suits the driver and the GPUs. Without a driver it is 13."""
        has_old_gpu = any(OLDEST_CAPABILITY[12] <= each < OLDEST_CAPABILITY[13] for each in self.capabilities)
        return 12 if 0 < self.cuda < 13 or has_old_gpu else 13


def read_driver(library: str = "libcuda.so.1") -> Driver:
    """This uses the library that PyTorch uses. NVML would ignore `CUDA_VISIBLE_DEVICES`."""
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return Driver(0)

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def capability(index: int) -> Capability:
        major, minor = (ask("cuDeviceGetAttribute", each, ask("cuDeviceGet", index)) for each in _CAPABILITY_ATTRIBUTES)
        return major, minor

    version = ask("cuDriverGetVersion") // 1000
    if error := cuda.cuInit(0):
        return Driver(version, error=0 if error in _NO_GPU else error)
    return Driver(version, tuple(map(capability, range(ask("cuDeviceGetCount")))))


if __name__ == "__main__":
    print(f"cuda{read_driver().best_cuda}")
