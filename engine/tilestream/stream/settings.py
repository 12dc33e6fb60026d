"""The settings of a stream that are not part of `TileSettings`, and the wording of their errors."""

import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from ..core.errors import InputError
from ..core.settings import StrPath, errors_name_keywords, option, require

BLUR_THRESHOLD = 0.3
"""A tile with a lower focus score counts as blurred."""


@contextmanager
def errors_name_keywords_outside_jobs() -> Iterator[None]:
    """Name keywords in the errors of a stream that a user made. A job may be a command, so it decides for itself."""
    try:
        yield
    except InputError:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        in_job = any(name.startswith("tilestream.") and not name.startswith("tilestream.stream.") for name in modules)
        with nullcontext() if in_job else errors_name_keywords():
            raise


@dataclass(frozen=True, kw_only=True)
class FocusSettings:
    """Which tiles are too blurred to use."""

    min_focus: float | None = option(
        None, f"Drop tiles with a lower focus score; {BLUR_THRESHOLD} drops the blurred ones. By default all are kept."
    )

    def __post_init__(self) -> None:
        is_valid = self.min_focus is None or (isinstance(self.min_focus, Real) and 0 <= self.min_focus <= 1)
        require(self, "min_focus", is_valid, f"from 0 to 1 ({BLUR_THRESHOLD} drops blurred tiles)")


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """Where a stream caches plans and, with a sampler, slide data. These settings never change a batch."""

    plan_cache: StrPath | None = option(None, "The folder for slide plans. The default is ~/.cache/tilestream/plans.")
    local_cache: StrPath | None = option(
        None, "A folder on this machine's own disk in which to cache slide data. The default is TMPDIR."
    )
    local_cache_gb: float | None = option(
        None, "The size of that cache in GB; 0 turns it off. The default is a quarter of the free space."
    )

    @errors_name_keywords_outside_jobs()
    def __post_init__(self) -> None:
        require(self, "local_cache_gb", 0 <= (self.local_cache_gb or 0) <= 1e5, "from 0 to 100000")

    @property
    def plan_folder(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tilestream" / "plans"
        return Path(self.plan_cache or home).expanduser()
