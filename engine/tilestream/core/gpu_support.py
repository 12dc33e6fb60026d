"""Finds the GPUs that this installation can use. For the others, it gives the cause and the remedy."""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

from tilestream_kernels import runtime

from .cuda_driver import OLDEST_CAPABILITY, Capability, Driver, read_driver
from .errors import one_line
from .extras import install_command


@dataclass(frozen=True)
class GpuSurvey:
    usable: list[int]
    """The numbers of the GPUs that PyTorch can run on."""
    unusable: dict[int, str]
    """The cause and the remedy for each other GPU."""

    @property
    def problem(self) -> str:
        """One sentence about the unusable GPUs, or "" if there is none."""
        names = ", ".join(f"cuda:{index}" for index in self.unusable)
        return f"{names} cannot be used, because {next(iter(self.unusable.values()))}" if self.unusable else ""


@cache
def survey_gpus() -> GpuSurvey:
    """PyTorch decides which GPUs are usable. The driver is asked only to explain the others."""
    capabilities, error = _start_cuda()
    if not capabilities:
        driver = read_driver()
        count = 1 if driver.error else len(driver.capabilities)
        return GpuSurvey([], {index: _why_cuda_fails(driver, error) for index in range(count)})
    unusable = {index: _why_unsupported(each) for index, each in enumerate(capabilities) if not _has_code_for(each)}
    return GpuSurvey([index for index in range(len(capabilities)) if index not in unusable], unusable)


@cache
def kernel_problem(index: int) -> str:
    """Why our kernels cannot run on this usable GPU, with the remedy, or "" if they can."""
    if find_spec("cupy") is None:
        return f"CuPy is not installed; {install_extra()}"
    try:
        # On its own, CuPy would then switch back to GPU 0, which creates a context there. PyTorch avoids that.
        with torch.cuda.device(index):
            runtime.load("crop", torch.device("cuda", index))
    except Exception as error:  # CuPy, NVRTC and the loader of their libraries each have their own classes.
        if re.search("out of memory|busy or unavailable", str(error)):  # PyTorch could not use the GPU either.
            raise
        return f"CuPy cannot load our kernels ({one_line(error)}); {_reinstall(read_driver())}"
    return ""


def install_extra() -> str:
    """The remedy for a missing CuPy, DALI or cuCIM. It names the extra that suits the installed PyTorch."""
    return "on Linux, run " + install_command("cuda12" if _torch_cuda() == 12 else "cuda13")


def _torch_cuda() -> int:
    return int((torch.version.cuda or "0").split(".")[0])


def _start_cuda() -> tuple[list[Capability], str]:
    """Return the capability of each GPU that PyTorch finds and, if it finds none, what it said."""
    # PyTorch's warnings about old drivers and GPUs would repeat ours, with other remedies.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            # `device_count` asks NVML until CUDA has started, and so counts GPUs even if the driver is too old.
            if torch.cuda.is_available():
                torch.cuda.init()
                return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())], ""
        except RuntimeError as error:
            return [], one_line(error)
    return [], one_line(Warning(caught[0].message)) if caught else "it finds no GPU"


def _has_code_for(capability: Capability) -> bool:
    """Machine code runs on later GPUs of the same major version, and PTX runs on all later GPUs."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # A build for AMD's GPUs lists neither kind.
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _why_cuda_fails(driver: Driver, error: str) -> str:
    if driver.error:
        return f"the NVIDIA driver does not start (CUDA error {driver.error}); check `nvidia-smi`, or reboot"
    if driver.cuda < min(OLDEST_CAPABILITY):
        return f"the NVIDIA driver supports only CUDA {driver.cuda}; install version 525 or later of the driver"
    if not _torch_cuda():
        return f"this PyTorch was built without CUDA; {_reinstall(driver)}"
    if driver.cuda < _torch_cuda():
        return f"PyTorch needs CUDA {_torch_cuda()} and the driver supports CUDA {driver.cuda}; {_reinstall(driver)}"
    return f"PyTorch cannot start CUDA ({error}); check `nvidia-smi`"


def _why_unsupported(capability: Capability) -> str:
    cause = "this PyTorch does not support compute capability {}.{}".format(*capability)
    if capability < OLDEST_CAPABILITY[12]:
        return f"{cause}; use a V100 or a newer GPU"
    driver = read_driver()
    if driver.best_cuda == _torch_cuda():
        return f"{cause}; install a PyTorch that does"
    return f"{cause}; {_reinstall(driver)}"


def _reinstall(driver: Driver) -> str:
    # The packages for CUDA 12 and 13 overwrite each other's files, so they cannot share an environment.
    extra = f"cuda{driver.best_cuda}"
    return (
        f"install tilestream in a new environment with the extra {extra}, "
        f"or run `make install EXTRA={extra}` in its source folder"
    )
