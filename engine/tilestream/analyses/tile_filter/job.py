"""Fits a filter or loads one, scores every tile of a run, and writes the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...cohorts.cohort import Cohort
from ...cohorts.ids import patient_from_name
from ...cohorts.settings import SplitSettings
from ...cohorts.split_files import numbered_split
from ...cohorts.tables import column_key
from ...core.devices import resolve_device
from ...core.errors import InputError, SlideError
from ...core.settings import as_list
from ...runs.pixels import RunPixels
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ..common.folds import splits_of
from .head import Head
from .labels import SAMPLE_TYPE, Labels, filter_cohort, read_labels
from .output import Scoring, write_output
from .result import FilterResult
from .settings import FilterCohort, FilterConfig, FilterRegions, FilterSettings, TuningSettings
from .stored import THRESHOLD, Filter, fitted_on
from .tuned import Tuned

_FEWEST_PATIENTS = 3


def _filter_tiles(
    path: Path,
    out: Path | None,
    tables: list[Path],
    splits: Path | None,
    slides: Sequence[str] | None,
    device_name: str,
    settings: FilterSettings,
    tuning: TuningSettings,
    regions: FilterRegions,
    cohort_settings: FilterCohort,
) -> Result:
    _refuse_contradictions(tables, splits, settings, tuning)
    run = Run(path).select(masks=regions.masks, keep=regions.keep, frame=regions.frame)
    device, pixels, out = resolve_device(device_name), RunPixels(run, slides), out or default_output(path, "filter")
    records, stored = run.records(), Filter.load(settings.model) if settings.model else None
    all_settings, question = (settings, tuning, regions, cohort_settings), {"tables": tables, "splits": splits}
    with write_result(out, "filter", *all_settings, runs=[run], question=question) as draft:
        ids = [record["slide_id"] for record in records]
        counts, faults = _tile_counts(run, ids)
        cohort, notes = filter_cohort(run, tables, splits, cohort_settings)
        labels = read_labels(run, cohort, counts, regions, settings)
        patient_of = {each: cohort.patient_of.get(each) or patient_from_name(each) for each in ids}
        notes += _label_notes(labels)
        if not stored:
            train = _training_slides(cohort, labels, splits, settings)
            own = {slide: labels.is_tumour[slide] for slide in train}
            classifier = (
                Tuned.fitted(pixels, own, patient_of, tuning, device, settings.seed)
                if tuning.arch
                else Head.fitted(run, own, patient_of, settings.seed)
            )
            stored = Filter(
                classifier, THRESHOLD, fitted_on(run, {patient_of[each] for each in train}, records, patient_of)
            )
        stored = replace(stored, threshold=settings.threshold or stored.threshold)
        stored.save(draft.folder)
        seen = stored.seen(run, records, patient_of)
        held_out = ({member.slide_id for member in cohort.members} & labels.is_tumour.keys()) - seen
        # Tiles that an earlier filter chose carry what that one knew.
        seen |= {slide for slide in counts if run.seen_by_filter(slide)}
        scoring = Scoring(run, stored.threshold, labels, patient_of, seen, held_out, faults)
        for scores in stored.classifier.scores(pixels, [slide for slide, count in counts.items() if count], device):
            scoring.add(scores)
        draft.facts |= {"run": str(path.resolve()), "splits": splits and str(splits)}
        # Without tables, the cohort was read from a temporary table that the user never saw.
        draft.facts |= {"table_notes": cohort.notes if tables else [], "label_notes": labels.notes}
        write_output(draft, scoring, stored, pixels, cohort, notes, settings.seed)
    return Result(out)


def _refuse_contradictions(
    tables: list[Path], splits: Path | None, settings: FilterSettings, tuning: TuningSettings
) -> None:
    if settings.model and (tuning.arch or splits):
        raise InputError(f"--model is fitted already; leave out {'--arch' if tuning.arch else '--splits'}")
    if settings.split is not None and not splits:
        raise InputError("--split is one of a file's; give --splits too")
    if not tables and column_key(settings.label or SAMPLE_TYPE) != SAMPLE_TYPE:
        raise InputError(f"--label {settings.label} is a column of a table; give --table too")


def _tile_counts(run: Run, slides: list[str]) -> tuple[dict[str, int], dict[str, str]]:
    """And why, for each slide that has no count."""
    counts, faults = {}, {}
    for slide in slides:
        try:
            counts[slide] = len(run.coords(slide))
        except SlideError as error:
            faults[slide] = str(error).removeprefix(f"{slide} ")
    if not any(counts.values()):
        such_as = " ({}: {})".format(*min(faults.items())) if faults else ""
        raise InputError(f"{run.path} has no tile to score{such_as}; see its slides.csv")
    return counts, faults


def _label_notes(labels: Labels) -> list[str]:
    if not labels.unusable:
        return []
    first = labels.unusable[0]
    return [
        f"The annotations of {len(labels.unusable)} slides were not used, such as {first}: {labels.lacking[first]}."
    ]


def _training_slides(cohort: Cohort, labels: Labels, splits: Path | None, settings: FilterSettings) -> list[str]:
    """Leaves in the cohort only these and the slides that are held out."""
    if absent := labels.absent_class(list(labels.is_tumour)):
        example = next(iter(labels.unusable or labels.lacking), "")
        such_as = f" ({example}: {labels.lacking[example]})" if example else ""
        raise InputError(
            f"no tile is labelled {absent}{such_as}; give --annotations, or a --table with a --label for slides"
        )
    cohort.exclude(["" if member.slide_id in labels.is_tumour else "no labels" for member in cohort.members])
    patients, column = len({member.patient_id for member in cohort.members}), settings.label or SAMPLE_TYPE
    if patients < _FEWEST_PATIENTS and not splits:
        raise InputError(f"{patients} labelled patients are too few to hold any out; label at least {_FEWEST_PATIENTS}")
    design = SplitSettings(
        label=column if all(cohort.text(column)) else None,
        folds=max(2, min(settings.folds, patients)),
        validation=0,
        ignore_site=settings.ignore_site,
        seed=settings.seed,
    )
    choices, number = splits_of(cohort, splits, design)[0], settings.split or 0
    train = numbered_split(choices, number, splits).slides["train"]
    if absent := labels.absent_class(train):
        raise InputError(
            f"no training patient has a tile labelled {absent}; label more patients, or choose other splits"
        )
    return train


def run(config: FilterConfig) -> FilterResult:
    settings = (
        config.part(FilterSettings),
        config.part(TuningSettings),
        config.part(FilterRegions),
        config.part(FilterCohort),
    )
    return FilterResult(
        _filter_tiles(
            config.run, config.out, as_list(config.table), config.splits, config.slides, config.device, *settings
        ).path
    )
