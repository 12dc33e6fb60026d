"""Runs `doctor`, which tries each library and device on this machine."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from ..core.errors import one_line
from ..core.extras import install_command
from ..core.threads import core_count

_REQUIRED = {"torch": "torch", "timm": "timm", "openslide": "openslide-python", "pyvips": "pyvips", "zarr": "zarr"}
_OPTIONAL = {"cupy": "cupy", "cucim": "cucim", "nvidia.dali": "nvidia-dali"}
"""How the names of their packages start. The rest of a name gives the version of CUDA."""
_FORMATS = {"fastslide": ("fastslide", "VSI and iSyntax"), "pylibCZIrw.czi": ("pylibCZIrw", "CZI with JPEG XR")}
"""The modules of the `formats` extra, each with its package and what it reads."""


@dataclass(frozen=True)
class DoctorCheck:
    name: str
    verdict: Literal["ok", "absent", "broken"]
    detail: str


@dataclass(frozen=True)
class DoctorResult:
    checks: list[DoctorCheck]

    @property
    def data(self) -> list[dict[str, Any]]:
        """What the command prints with --json."""
        return [asdict(check) for check in self.checks]

    @property
    def failure(self) -> str:
        broken = [check.name for check in self.checks if check.verdict == "broken"]
        return f"these checks failed: {', '.join(broken)}" if broken else ""

    def summary(self) -> str:
        return "\n".join(f"{check.verdict:7}{check.name:14}{check.detail}" for check in self.checks)


def run() -> DoctorResult:
    return DoctorResult(list(_run_checks()))


def _run_checks() -> Iterator[DoctorCheck]:
    yield DoctorCheck("python", "ok", f"{platform.python_version()} on {platform.system()}, {core_count()} cores")
    required = [
        _attempt(module, partial(_import, module, package), f"reinstall {package}")
        for module, package in _REQUIRED.items()
    ]
    yield from required
    if required[0].verdict == "broken":  # Every other check needs PyTorch.
        return
    from ..core.gpu_support import install_extra

    for module, prefix in _OPTIONAL.items():
        check = _attempt(module, partial(_import_optional, module, prefix), install_extra())
        yield replace(check, verdict="absent") if check.verdict == "broken" else check
    for module, (package, formats) in _FORMATS.items():
        remedy = f"to read {formats}, run {install_command('formats')}"
        check = _attempt(package, partial(_import, module, package), remedy)
        yield check if find_spec(package) else replace(check, verdict="absent")
    yield _attempt("cpu tiles", partial(_decode_a_slide, "cpu"), "reinstall tilestream")
    yield from _check_gpus()


def _check_gpus() -> Iterator[DoctorCheck]:
    from ..core.gpu_support import kernel_problem, survey_gpus

    gpus = survey_gpus()
    if not gpus.usable and not gpus.unusable:
        yield DoctorCheck("gpu", "absent", "no NVIDIA GPU was found; everything runs on the CPU")
    for index, problem in gpus.unusable.items():
        yield DoctorCheck(f"cuda:{index}", "broken", problem)
    for index in gpus.usable:
        check = _attempt(f"cuda:{index}", partial(_describe_gpu, index), "check `nvidia-smi`")
        yield check
        if check.verdict == "broken":
            continue
        if problem := kernel_problem(index):
            yield DoctorCheck(f"cuda:{index} tiles", "broken", f"slides are decoded on the CPU, because {problem}")
        else:
            yield _attempt(f"cuda:{index} tiles", partial(_decode_a_slide, f"cuda:{index}"), "use --device cpu")


def _attempt(name: str, check: Callable[[], str], remedy: str) -> DoctorCheck:
    try:
        return DoctorCheck(name, "ok", check())
    except Exception as error:
        return DoctorCheck(name, "broken", f"{one_line(error)}; {remedy}")


def _import(module: str, package: str) -> str:
    import_module(module)
    return version(package)


def _import_optional(module: str, prefix: str) -> str:
    packages = sorted({f"{each.name} {each.version}" for each in distributions() if str(each.name).startswith(prefix)})
    if not packages:
        raise ImportError("it is not installed")
    # cuCIM complains on standard output where there is no driver.
    if module != "cucim":
        import_module(module)
    return ", ".join(packages)


def _describe_gpu(index: int) -> str:
    from ..core.devices import resolve_device

    # This raises an error if other programs have taken the GPU.
    gpu = resolve_device(f"cuda:{index}", warn=False)
    return f"{gpu.name}, {gpu.memory_budget(gpu_fraction=1, cpu_bytes=0) / 2**30:.0f} GiB"


def _decode_a_slide(device: str) -> str:
    import numpy as np
    import openslide

    from ..demo.slides import write_slide
    from ..demo.synthetic_tissue import generate_tissue
    from ..stream.tile_stream import TileStream

    with tempfile.TemporaryDirectory() as folder:
        path = write_slide(Path(folder) / "check.svs", generate_tissue(512, 512), mpp=0.5)
        stream = TileStream(path, device=device)
        (batch,) = stream
        with openslide.OpenSlide(path) as reference:
            expected = [reference.read_region((x, y), 0, (256, 256)).convert("RGB") for x, y in batch.coords.tolist()]
    if stream.reports[0].declined_tiles or not np.array_equal(batch.images.cpu(), np.array(expected)):
        raise RuntimeError("its tiles fell back to another decoder, or differ from OpenSlide's")
    return f"{stream.reports[0].decoder} gives OpenSlide's pixels"
