"""`doctor`: whether this machine can run each part, found out by running it."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from ..core.errors import one_line
from ..core.threads import core_count

_REQUIRED = {"torch": "torch", "timm": "timm", "openslide": "openslide-python", "pyvips": "pyvips", "zarr": "zarr"}
_OPTIONAL = {"cupy": "cupy-cuda13x", "cucim": "cucim-cu13", "nvidia.dali": "nvidia-dali-cuda130"}


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "absent", "broken"]
    detail: str


def examine() -> Iterator[Finding]:
    yield Finding("python", "ok", f"{platform.python_version()} on {platform.system()}, {core_count()} cores")
    for module, package in (_REQUIRED | _OPTIONAL).items():
        finding = _attempt(module, partial(_import, module, package), f"reinstall {package}")
        is_excused = finding.verdict == "broken" and module in _OPTIONAL
        yield Finding(module, "absent", finding.detail) if is_excused else finding
    yield _attempt("cpu tiles", partial(_stream, "cpu"), "reinstall tilestream")

    import torch

    if not torch.cuda.is_available():
        cause = "no NVIDIA GPU with a CUDA 13 driver was found" if torch.version.cuda else "this PyTorch has no CUDA"
        yield Finding("gpu", "absent", f"{cause}; everything runs on the CPU")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield Finding(f"cuda:{index}", "ok", f"{card.name}, {card.total_memory / 2**30:.0f} GiB")
        yield _attempt(f"cuda:{index} tiles", partial(_stream, f"cuda:{index}"), "use --device cpu")


def _attempt(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Exception as error:
        return Finding(name, "broken", f"{one_line(error)}; {remedy}")


def _import(module: str, package: str) -> str:
    # cuCIM complains on standard output where there is no driver.
    if module != "cucim":
        import_module(module)
    return version(package)


def _stream(device: str) -> str:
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
        raise RuntimeError("its tiles were declined or differ from OpenSlide's")
    return f"{stream.reports[0].decoder} gives OpenSlide's pixels"
