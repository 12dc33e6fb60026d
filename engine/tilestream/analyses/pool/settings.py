"""The options of `pool`."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...cohorts.settings import CohortSettings, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require
from ...core.user_code import is_reference
from ...encoders.slide_catalogue import SLIDE_ENCODERS
from ...tiling.settings import RegionSettings
from ..common.settings import DEVICE_HELP, OUT_HELP, RUN_HELP, TABLE_HELP

_METHODS = f"mean, {', '.join(SLIDE_ENCODERS)}, or your own function as FILE.py:FUNCTION"


@dataclass(frozen=True, kw_only=True)
class SlideEncoderSettings:
    weights: StrPath | None = option(None, "The slide encoder's weights file or folder, instead of a download.")
    trust_remote_code: bool = option(False, "Allow titan or prism to run the Python code that comes with the model.")
    revision: str | None = option(None, "The full hash of the commit to download from the model's repository.")
    device: str = option("auto", DEVICE_HELP)

    def __post_init__(self) -> None:
        is_commit = self.revision is None or bool(re.fullmatch("[0-9a-f]{40}", self.revision))
        require(self, "revision", is_commit, "a commit's hash of 40 characters, because a branch or tag can change")


@dataclass(frozen=True)
class PoolConfig(JobConfig, SlideEncoderSettings, CohortSettings, RegionSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    method: str | Callable[..., Any] = option("mean", f"The way to pool: {_METHODS}.")
    by_patient: bool = option(False, "Also average the vectors of each patient's slides.")
    table: Tables | None = option(None, TABLE_HELP)
    out: StrPath | None = option(None, OUT_HELP)

    @property
    def named_method(self) -> str | None:
        """The method's name in lower case, or None for a user's function."""
        return None if callable(self.method) or is_reference(self.method) else str(self.method).casefold()

    def validate(self) -> None:
        require(self, "method", self.named_method in (None, "mean", *SLIDE_ENCODERS), _METHODS)
        if self.named_method not in SLIDE_ENCODERS:
            self.refuse("this --method loads no slide encoder", SlideEncoderSettings, allow=["device"])
        if self.weights:
            self.refuse("nothing is downloaded with --weights", "revision")
