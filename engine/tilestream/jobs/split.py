"""`split`: folds by patient and site, in one file."""

from dataclasses import astuple, fields
from pathlib import Path

from ..cohorts.cohort import Cohort
from ..cohorts.join import Exclusion
from ..cohorts.settings import CohortSettings, SplitSettings
from ..cohorts.slide_list import list_slides
from ..cohorts.split_files import encode_splits, load_splits
from ..cohorts.splits import Design, make_splits
from ..cohorts.tables import to_csv
from ..errors import InputError
from ..runs.run import Run
from ..runs.safe_files import replace_file


def split(
    tables: list[Path], out: Path, slides: list[Path] | None, cohort_settings: CohortSettings, settings: SplitSettings
) -> tuple[Cohort, Design]:
    if out.suffix.lower() not in (".json", ".csv"):
        raise InputError(f"--out must end in .json or .csv, not {out.name!r}")
    if out.exists():
        try:
            load_splits(out)
        except InputError as error:
            raise InputError(f"{out} exists and is not a split file; choose another --out") from error
    cohort, unusable = cohort_of(tables, slides, cohort_settings)
    cohort.exclude([unusable.get(member.slide_id, "") for member in cohort.members])
    design = make_splits(cohort, settings)
    out.parent.mkdir(parents=True, exist_ok=True)
    header = [field.name for field in fields(Exclusion)]
    replace_file(exclusions_path(out), to_csv([header, *map(astuple, cohort.exclusions)]))
    replace_file(out, encode_splits(design.splits, as_csv=out.suffix.lower() == ".csv"))
    return cohort, design


def exclusions_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.excluded.csv")


def cohort_of(tables: list[Path], slides: list[Path] | None, settings: CohortSettings) -> tuple[Cohort, dict[str, str]]:
    """The cohort on `slides`, which may be runs too, and why some of those cannot be used."""
    ids, unusable = list[str](), dict[str, str]()
    for path in slides or ():
        if (path / "run.json").exists():
            records = Run(path).records()
            ids += [record["slide_id"] for record in records]
            unusable |= {
                each["slide_id"]: f"{each['status']} in the run" for each in records if each["status"] != "done"
            }
        else:
            sources = list_slides(path)
            ids += [source.id for source in sources]
            unusable |= {source.id: "two files have this id" for source in sources if source.clash}
            unusable |= {source.id: "no such file" for source in sources if not source.path.exists()}
    return Cohort(tables, list(dict.fromkeys(ids)) if slides else None, settings), unusable
