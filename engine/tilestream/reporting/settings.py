from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..analyses.common.settings import MOVED_SLIDES_HELP, RUN_HELP
from ..cohorts.settings import SlideInputs
from ..core.jobs import JobConfig
from ..core.settings import StrPath, argument, option, require


@dataclass(frozen=True)
class ReportConfig(JobConfig):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    out: StrPath | None = option(None, "The HTML file to write. By default RUN/report.html.")
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    title: str | None = option(None, "The page's heading. By default the run's name.")
    note: str | None = option(None, "A warning to show under the heading.")
    include: StrPath | Sequence[StrPath] | None = option(None, "A folder of results outside the run.")
    masks: int = option(1000, "The largest number of tissue masks to show. The more there are, the smaller they get.")

    def validate(self) -> None:
        require(self, "masks", self.masks >= 0, "0 or more")
