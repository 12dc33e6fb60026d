"""The options of `view`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ...analyses.common.settings import MOVED_SLIDES_HELP, RUN_HELP
from ...cohorts.settings import SlideInputs
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require


@dataclass(frozen=True)
class ViewConfig(JobConfig):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    port: int | None = option(None, "The port to listen on, on this machine only. By default, any free port.")
    no_browser: bool = option(False, "Only print the address, and do not open a browser.")
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    annotations: StrPath | None = option(
        None, "A folder of annotations to show. By default, the one that the run's results used."
    )
    include: StrPath | Sequence[StrPath] | None = option(None, "A folder of results outside the run.")

    def validate(self) -> None:
        require(self, "port", 0 <= (self.port or 0) <= 65535, "from 0 to 65535")
