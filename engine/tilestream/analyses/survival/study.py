"""Runs and tables become patients, outcomes and folds. Bad input is found here, before anything is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings, SplitSettings
from ...cohorts.splits import Split
from ...core.errors import InputError
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from ..common.cohort import cohort_of
from ..common.folds import pretrained_on, splits_of
from .evaluation import Evaluation
from .fold_metrics import Judge
from .outcomes import read_outcomes, require_enough
from .patients import Patients, binned, folds_of, leave_out_normal, leave_out_tileless
from .settings import CoxSettings, OutcomeSettings


@dataclass(frozen=True)
class Study:
    runs: list[Run]
    """One for each split."""
    cohort: Cohort
    splits: list[Split]
    evaluation: Evaluation
    split_notes: list[str]
    notes: list[str]
    """What limits the conclusions."""

    @classmethod
    def design(
        cls,
        runs: Sequence[Run],
        tables: list[Path],
        splits_file: Path | None,
        outcome: OutcomeSettings,
        cox: CoxSettings,
        splitting: SplitSettings,
        cohort_settings: CohortSettings,
    ) -> Self:
        if not (tables and outcome.time):
            raise InputError("fitting needs outcomes; give --table, --time and --event, or --model to score a run")
        if len(runs) > 1 and not splits_file:
            raise InputError("each of several runs belongs to one split; give the --splits that their pretraining used")
        for run in runs:
            _ = run.encoder  # refuses a run without features
        cohort, horizon = cohort_of(tables, [runs[0].path], cohort_settings), cox.horizon_bin * cox.bin_days
        leave_out_normal(cohort, cohort_settings)
        known = read_outcomes(cohort, outcome)
        notes = leave_out_tileless(cohort, runs)
        for run in runs[1:]:
            require_one_tile_size(run, [member.slide_id for member in cohort.members])
        require_enough(cohort, known, outcome, horizon)
        splits, split_notes = splits_of(cohort, splits_file, replace(splitting, label=splitting.label or outcome.event))
        require_enough(cohort, known, outcome, horizon)
        if len(runs) not in (1, len(splits)):
            raise InputError(f"there are {len(runs)} runs for {len(splits)} splits; give one, or one for each in order")

        patients = Patients.of(cohort.members)
        in_days = patients.outcomes(known)
        in_bins = binned(in_days, cox.bin_days)
        folds = folds_of(splits, patients, in_bins)
        if len({run.path for run in runs}) > 1:
            _require_in_order(runs, [patients[test] for test in folds.test])
        judge = Judge(in_bins, folds, cox.horizon_bin, splitting.seed)
        if unseen := {
            str(stratum)
            for train, test in zip(folds.train, folds.test, strict=True)
            for stratum in {*in_days.strata[test]} - {*in_days.strata[train]}
        }:
            notes.append(
                f"Some splits test {outcome.strata} {', '.join(sorted(unseen)[:5])} without training on it, "
                "so their Brier score uses the baseline hazard and follow-up of the other strata."
            )
        evaluation = Evaluation(patients, in_days, judge, cox)
        return cls(list(runs) * (len(splits) // len(runs)), cohort, splits, evaluation, split_notes, notes)

    def require_validation(self) -> None:
        for number, val in enumerate(self.evaluation.judge.folds.val):
            if not val.any():
                raise InputError(
                    f"split {number} has no validation patients; add some, or give one --alpha, --k and --method"
                )


def _require_in_order(runs: Sequence[Run], tested: Sequence[Patients]) -> None:
    """A run is out of place if its encoder saw its split's test patients, and none of another's."""
    for number, run in enumerate(runs):
        seen = [len(pretrained_on(run, each.members)) for each in tested]
        if seen[number] and 0 in seen:
            cause = f"{run.path} is given for split {number}, but was pretrained on {seen[number]} of its test patients"
            raise InputError(f"{cause} and on none of split {seen.index(0)}'s; give the runs in the order of --splits")
