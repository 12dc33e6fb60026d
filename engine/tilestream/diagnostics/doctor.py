"""Runs `doctor`, which tries each library and device on this machine."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from ..core.errors import one_line
from ..core.threads import core_count

_REQUIRED = {"torch": "torch", "timm": "timm", "openslide": "openslide-python", "pyvips": "pyvips", "zarr": "zarr"}
_OPTIONAL = {"cupy": "cupy-cuda13x", "cucim": "cucim-cu13", "nvidia.dali": "nvidia-dali-cuda130"}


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
    for module, package in (_REQUIRED | _OPTIONAL).items():
        check = _attempt(module, partial(_import, module, package), f"reinstall {package}")
        is_absent = check.verdict == "broken" and module in _OPTIONAL
        yield DoctorCheck(module, "absent", check.detail) if is_absent else check
    yield _attempt("cpu tiles", partial(_decode_a_slide, "cpu"), "reinstall tilestream")

    import torch

    if not torch.cuda.is_available():
        cause = "no NVIDIA GPU with a CUDA 13 driver was found" if torch.version.cuda else "this PyTorch has no CUDA"
        yield DoctorCheck("gpu", "absent", f"{cause}; everything runs on the CPU")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield DoctorCheck(f"cuda:{index}", "ok", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
        yield _attempt(f"cuda:{index} tiles", partial(_decode_a_slide, f"cuda:{index}"), "use --device cpu")


def _attempt(name: str, check: Callable[[], str], remedy: str) -> DoctorCheck:
    try:
        return DoctorCheck(name, "ok", check())
    except Exception as error:
        return DoctorCheck(name, "broken", f"{one_line(error)}; {remedy}")


def _import(module: str, package: str) -> str:
    # cuCIM complains on standard output where there is no driver.
    if module != "cucim":
        import_module(module)
    return version(package)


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
