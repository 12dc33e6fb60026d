"""A GPU streaming engine for whole-slide pathology images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, SlideError

if TYPE_CHECKING:
    from .runs.run import Run, open_run
    from .slides.slide import Slide, open_slide
    from .stain.vahadane import Vahadane
    from .stream.batches import Batch
    from .stream.tile_stream import TileStream

    __version__: str

__all__ = ["Batch", "InputError", "Run", "Slide", "SlideError", "TileStream", "Vahadane", "open_run", "open_slide"]

# Imported on first use, so that `tilestream --help` does not wait for PyTorch.
_HOMES = {
    "Batch": ".stream.batches",
    "Run": ".runs.run",
    "Slide": ".slides.slide",
    "TileStream": ".stream.tile_stream",
    "Vahadane": ".stain.vahadane",
    "open_run": ".runs.run",
    "open_slide": ".slides.slide",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
