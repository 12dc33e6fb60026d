"""The options of `split`, and the help texts of the options that most analyses take."""

from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, SplitSettings, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, required_option

RUN_HELP = "The run folder."
OUT_HELP = "The folder to write the result to. By default, a folder inside the run."
TABLE_HELP = "A CSV, TSV or Excel table of patients or slides."
SPLITS_HELP = "A split file from `tilestream split` or from CLAM."
MOVED_SLIDES_HELP = "Where the run's slides are now, if they were moved."
DEVICE_HELP = "auto, cpu, cuda or cuda:N."


@dataclass(frozen=True)
class SplitConfig(JobConfig, SplitSettings, CohortSettings):
    tables: Tables = argument("CSV, TSV or Excel tables of patients, of slides or of both.")
    _: KW_ONLY
    out: StrPath = required_option("The split file to write, ending in .json or .csv.")
    slides: SlideInputs | None = option(
        None,
        "Split only these slides (files, folders, a table of paths or a run), and keep copies of a slide in one fold.",
    )
