"""What `doctor`, the jobs and the Makefile do with each driver and GPU. The driver and `torch.cuda` are mocks."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilestream as ts
from tests.support.host_kernels import COMPILER
from tilestream.core import devices, gpu_support
from tilestream.core.cuda_driver import Driver, read_driver
from tilestream.core.devices import CPU, Device, resolve_device
from tilestream.diagnostics import doctor
from tilestream.training.ranks import Ranks
from tilestream_kernels import runtime

ROOT = Path(__file__).parents[2]
P100, V100, T4, L40, H100, B300 = (6, 0), (7, 0), (7, 5), (8, 9), (9, 0), (10, 3)
# From `torch.cuda.get_arch_list()` in PyPI's wheels of PyTorch 2.10 and 2.14.
BUILT_FOR = {"12.8": "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"}
DRIVER_SOURCE = """
extern "C" {
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned) { return ERROR; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 10; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int capability = device == 11 ? SECOND : 90;
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
    return 0;
}
}
"""


@pytest.fixture
def machine(monkeypatch):
    """Returns a function that sets up a machine. That returns the GPUs on which CuPy has created a context."""
    caches = gpu_support.survey_gpus, gpu_support.kernel_problem, devices._warn_once

    def set_up(gpus, driver=13, built="13.0", driver_error=0, has_cupy=True, cupy_error=""):
        starts = bool(gpus and built and driver >= int(float(built)) and not driver_error)
        current, contexts = [0], set()

        def is_available():
            if built and gpus and not starts:
                warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
            return starts

        def properties(device):
            if not starts:
                raise RuntimeError("The NVIDIA driver on your system is too old")
            return SimpleNamespace(name="Mock GPU", total_memory=16 << 30)

        @contextmanager
        def selected(index):
            current.append(index)
            try:
                yield
            finally:
                current.pop()

        def load(_module, device):
            # CuPy switches to the GPU and back with cudaSetDevice, which creates a context since CUDA 12.
            contexts.update([device.index, current[-1]])
            if cupy_error:
                raise RuntimeError(cupy_error)

        mocks = {
            "is_available": is_available,
            "init": lambda: properties(0),
            "device_count": lambda: len(gpus) if built else 0,  # NVML counts them even if CUDA cannot start.
            "get_device_properties": properties,
            "get_device_capability": lambda index: properties(index) and gpus[index],
            "get_arch_list": lambda: BUILT_FOR[built].split(),
            "get_device_name": lambda device: properties(device).name,
            "device": selected,
            "current_device": lambda: current[-1],
            "set_device": lambda device: current.append(getattr(device, "index", device)),
        }
        for name, mock in mocks.items():
            monkeypatch.setattr(torch.cuda, name, mock)
        monkeypatch.setattr(torch.version, "cuda", built)
        found = Driver(driver, () if driver_error else tuple(gpus), driver_error)
        monkeypatch.setattr(gpu_support, "read_driver", lambda: found)
        monkeypatch.setattr(gpu_support, "find_spec", lambda _: has_cupy or None)
        monkeypatch.setattr(runtime, "load", load)
        monkeypatch.setattr(doctor, "_decode_a_slide", lambda device: f"decoded on {device}")
        for each in caches:
            each.cache_clear()
        return contexts

    yield set_up
    for each in caches:
        each.cache_clear()


def gpu(index, kernels=True):
    return Device(torch.device("cuda", index), kernels)


def broken_checks():
    return {check.name: check.detail for check in doctor.run().checks if check.verdict == "broken"}


@pytest.mark.parametrize(
    ("setup", "cause", "remedy"),
    [
        ({"gpus": [H100], "driver": 12}, "the driver supports CUDA 12", "make install EXTRA=cuda12"),
        ({"gpus": [V100]}, "compute capability 7.0", "a new environment with the extra cuda12"),
        ({"gpus": [P100], "built": "12.8"}, "compute capability 6.0", "a newer GPU"),
        ({"gpus": [H100], "driver": 11, "built": "12.8"}, "only CUDA 11", "version 525"),
        ({"gpus": [H100], "built": None}, "built without CUDA", "make install EXTRA=cuda13"),
        ({"gpus": [H100], "driver_error": 803}, "CUDA error 803", "nvidia-smi"),
    ],
)
def test_an_unusable_gpu_is_reported_once_with_its_remedy(machine, caplog, recwarn, setup, cause, remedy):
    machine(**setup)
    assert resolve_device("cpu") == resolve_device("auto", warn=False) == CPU and not caplog.messages
    assert resolve_device("auto") == resolve_device("auto") == CPU
    assert not recwarn
    (warning,) = caplog.messages
    with pytest.raises(ts.InputError) as refusal:
        resolve_device("cuda")
    ((name, detail),) = broken_checks().items()
    assert name == "cuda:0"
    assert all(cause in text and remedy in text for text in (warning, str(refusal.value), detail))


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ({"gpus": [], "driver": 0}, CPU),
        ({"gpus": [T4, L40, H100, B300]}, gpu(0)),
        ({"gpus": [V100], "driver": 12, "built": "12.8"}, gpu(0)),
        ({"gpus": [H100], "built": "12.8"}, gpu(0)),
    ],
)
def test_a_sound_installation_gives_no_warning(machine, caplog, setup, expected):
    machine(**setup)
    assert resolve_device("auto") == expected
    assert not caplog.messages and not broken_checks()


def test_an_old_gpu_is_skipped_among_newer_ones(machine, caplog):
    machine([V100, H100, H100])
    assert resolve_device("cuda:2") == gpu(2) and not caplog.messages
    assert resolve_device("auto") == gpu(1)
    assert ["cuda:0 cannot be used" in message for message in caplog.messages] == [True]
    for name, message in [("cuda:0", "compute capability 7.0"), ("cuda:3", "a number below 3")]:
        with pytest.raises(ts.InputError, match=message):
            resolve_device(name)


def test_a_worker_takes_no_memory_on_the_first_gpu(machine):
    contexts = machine([H100, H100, H100])
    assert (resolve_device("cuda:2"), contexts) == (gpu(2), {2})


def test_each_rank_takes_one_usable_gpu_and_touches_no_other(machine, caplog, monkeypatch):
    contexts = machine([V100, H100, H100])
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert (Ranks.of_this_process("auto").device, contexts, caplog.messages) == (gpu(2), {2}, [])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(ts.InputError, match="3 ranks, but usable GPUs for only 2"):
        Ranks.of_this_process("auto")


@pytest.mark.parametrize(
    ("setup", "remedy"),
    [
        ({"gpus": [H100], "has_cupy": False}, "'cupy-cuda13x>="),
        ({"gpus": [H100], "built": "12.8", "has_cupy": False}, "'cupy-cuda12x>="),
        ({"gpus": [H100], "cupy_error": "Failure finding libnvrtc.so.12"}, "EXTRA=cuda13"),
        ({"gpus": [B300], "built": "12.8", "cupy_error": "invalid value for --gpu-architecture"}, "EXTRA=cuda13"),
    ],
)
def test_without_our_kernels_only_decoding_moves_to_the_cpu(machine, caplog, setup, remedy):
    machine(**setup)
    device = resolve_device("cuda")
    assert (device, device.for_decoding) == (gpu(0, kernels=False), CPU)
    assert Device.of(device.memory) == resolve_device("auto") == device
    (warning,) = caplog.messages
    assert remedy in warning and remedy in broken_checks()["cuda:0 tiles"]


def test_a_full_gpu_is_not_taken_for_a_faulty_installation(machine):
    machine([H100], cupy_error="cudaErrorMemoryAllocation: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        resolve_device("auto")
    assert "out of memory" in broken_checks()["cuda:0"]


def build_driver(folder, version, second=90, error=0):
    if not COMPILER or sys.platform != "linux":
        pytest.skip("needs g++ on Linux")
    library, values = folder / "libcuda.so.1", [f"-DVERSION={version}", f"-DSECOND={second}", f"-DERROR={error}"]
    command = [COMPILER, "-shared", "-fPIC", *values, "-o", library, "-x", "c++", "-"]
    subprocess.run(command, input=DRIVER_SOURCE, text=True, check=True)
    return str(library)


@pytest.mark.parametrize(
    ("values", "expected", "best"),
    [
        ((13010, 75), Driver(13, (H100, T4)), 13),
        ((13010, 70), Driver(13, (H100, V100)), 12),
        ((13010, 60), Driver(13, (H100, P100)), 13),
        ((12040, 90), Driver(12, (H100, H100)), 12),
        ((12040, 90, 100), Driver(12), 12),
        ((13010, 90, 803), Driver(13, error=803), 13),
    ],
)
def test_the_driver_and_the_gpus_choose_the_extra(tmp_path, values, expected, best):
    driver = read_driver(build_driver(tmp_path, *values))
    assert (driver, driver.best_cuda) == (expected, best)


def test_a_machine_without_a_driver_gets_cuda_13(tmp_path):
    assert read_driver(str(tmp_path / "libcuda.so.1")).best_cuda == 13


def test_make_asks_the_driver_and_then_keeps_its_extra(tmp_path):
    build_driver(tmp_path, 12040)
    for name in ("Makefile", "pyproject.toml", "engine"):
        (tmp_path / name).symlink_to(ROOT / name)

    def commands(*arguments):
        environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(tmp_path)}
        command = ["make", "--dry-run", "install", f"PYTHON={sys.executable}", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return result.stdout + result.stderr

    assert "[dev,cuda12]" in commands() and "--clear" not in commands()
    (tmp_path / ".venv/lib/python3.11/site-packages/cupy_cuda13x-14.2.dist-info").mkdir(parents=True)
    assert "[dev,cuda13]" in commands() and "--clear" not in commands()
    (tmp_path / ".venv/.installed").touch()
    assert "pip" not in commands()
    assert "[dev,cuda12]" in commands("EXTRA=cuda12") and "--clear" in commands("EXTRA=cuda12")
    assert "must be cuda12 or cuda13" in commands("EXTRA=12")
