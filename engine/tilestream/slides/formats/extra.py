"""The libraries of the `formats` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.errors import SlideError, one_line
from ...core.extras import install_command
from ..reader import PixelSize
from .unsupported import CHECK_OR_CONVERT


def import_extra(module: str, subject: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise SlideError(f"{subject} needs the package {package}; run {install_command('formats')}") from error


@contextmanager
def header_errors(format_name: str) -> Iterator[None]:
    """Turn what a library raises for a file's header into a `SlideError`."""
    try:
        yield
    except SlideError:
        raise
    except Exception as error:  # The libraries are C++, and their exceptions arrive with almost any type.
        raise SlideError(f"cannot read this {format_name} file ({one_line(error)}); {CHECK_OR_CONVERT}") from error


def open_with_fastslide(path: Path, format_name: str) -> Any:
    fastslide = import_extra("fastslide", f"the {format_name} format")
    with header_errors(format_name):
        return fastslide.FastSlide.from_file_path(path)


def stated_size(mpp: tuple[float, float], source: str) -> PixelSize | None:
    """These formats state 0 if the pixel size is unknown."""
    return PixelSize(*mpp, source) if min(mpp) > 0 else None
