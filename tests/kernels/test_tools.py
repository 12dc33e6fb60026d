"""The kernels under NVIDIA's compiler and under sanitizers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import host_kernels
from tilestream_kernels import runtime

PACKAGE = Path(runtime.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE).with_suffix("").as_posix() for path in PACKAGE.rglob("*.cu"))
# The kernels of a subpackage share one file of tests.
KERNEL_TESTS = sorted({str(Path(__file__).with_name(f"test_{module.split('/')[0]}.py")) for module in MODULES})
# In one process, whatever the project's own options.
PYTEST = [sys.executable, "-m", "pytest", "-qs", "-o", "addopts=", "-p", "no:cacheprovider", *KERNEL_TESTS, "-k"]


def _architectures():
    """The oldest that we support, and the H100's. With TILESTREAM_TEST_ALL_GPUS, all from sm_70 on."""
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        return []
    supported = [each for each in nvrtc.nvrtcGetSupportedArchs()[1] if each >= 70]
    chosen = supported if "TILESTREAM_TEST_ALL_GPUS" in os.environ else [supported[0], 90]
    return [f"sm_{each}" for each in chosen]


@pytest.mark.parametrize("architecture", _architectures())
@pytest.mark.parametrize("module", MODULES)
def test_nvrtc_compiles_every_kernel_without_warnings(module, architecture):
    from cuda.bindings import nvrtc

    source = runtime.source(module)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{module}.cu".encode(), 0, [], [])
    (result,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    # This notice of NVRTC 12 is about sm_70 itself, and not about our code.
    log = re.sub(rb"nvrtc: warning: Architectures prior to .* are deprecated .*", b"", log)
    assert (result, log.strip(b"\0 \n")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
    binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    assert all(f".text.{name}".encode() in binary for name in re.findall(r"__global__ void (\w+)", source))


@pytest.mark.skipif(not host_kernels.COMPILER or sys.platform != "linux", reason="needs g++ on Linux")
def test_no_kernel_leaves_its_buffers_under_asan():
    libraries = [
        subprocess.check_output([host_kernels.COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(libraries[0]).exists():
        pytest.skip("g++ has no AddressSanitizer here")
    # A report still shows where a kernel strayed. Recording the stack of every allocation would take most of the time.
    options = "detect_leaks=0:malloc_context_size=0"
    environment = {host_kernels.SANITIZE: "1", "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
    command = [*PYTEST, "hosted and not real"]  # real tiles are large, and no likelier to stray
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.skipif(not (torch.cuda.is_available() and shutil.which("compute-sanitizer")), reason="no GPU to check")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    # PyTorch's allocator would hide a step from one tensor into the next.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", *PYTEST, "cuda"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
