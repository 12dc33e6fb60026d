"""The options of `survival`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import product
from typing import Literal

from ...cohorts.settings import CohortSettings, SlideInputs, SplitSettings, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, as_list, comma_separated, flag, option, require
from ...tiling.settings import MAX_SIZE, RegionSettings
from ..common.clustering.settings import ClusterSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, SPLITS_HELP, TABLE_HELP

DAYS_IN = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
ALPHAS = [10 ** (half / 2) for half in range(-8, 5)]

CLUSTERS, STAGE, CLINICAL, BATCH, LINEAR = "clusters", "stage", "clinical", "batch", "linear"
QUICK = (STAGE, CLINICAL, BATCH)
ATTENTION = ("deepsurv-mil", "nnsurv-mil")
TITLES = {
    CLUSTERS: "Cluster proportions, Cox",
    STAGE: "Stage, Kaplan-Meier",
    CLINICAL: "Stage, age and sex, Cox",
    BATCH: "Site, scanner and tile count, Cox",
    LINEAR: "Mean slide vectors, Cox",
    "deepsurv-tiles": "Tiles, DeepSurv",
    "nnsurv-tiles": "Tiles, NN-Surv",
    "deepsurv-mil": "Attention MIL, DeepSurv",
    "nnsurv-mil": "Attention MIL, NN-Surv",
}
BASELINES = tuple(name for name in TITLES if name != CLUSTERS)


@dataclass(frozen=True, kw_only=True)
class OutcomeSettings:
    """The columns that hold the outcomes, and what their values mean."""

    time: str | None = option(None, "The column of times to the event, or to the last follow-up if there was none.")
    event: str | None = option(None, "The column that says whether the event happened.")
    event_value: list[str] | None = option(None, "The value of the --event column that means an event.")
    censored_value: list[str] | None = option(None, "A value that means censored. Needed if there are several.")
    follow_up: str | None = option(None, "A separate column of times for the patients without an event.")
    time_unit: Literal["days", "weeks", "months", "years"] | None = option(
        None, "The unit of the times. By default, the unit in the column's name, or else days."
    )
    strata: str | None = option(None, "A column, such as cohort, whose groups each have their own baseline hazard.")

    def __post_init__(self) -> None:
        require(self, "time_unit", self.time_unit in (None, *DAYS_IN), f"one of {', '.join(DAYS_IN)}")
        for name, needed in (("time", "event"), ("event", "time"), ("censored_value", "event_value")):
            if getattr(self, name) and not getattr(self, needed):
                raise InputError(f"{flag(name)} is not enough; give {flag(needed)} too")

    def stated_unit(self, column: str | None) -> str | None:
        """The unit that --time-unit or the column's name gives."""
        return self.time_unit or next((unit for unit in DAYS_IN if unit in (column or "").casefold()), None)

    def unit_of(self, column: str | None) -> str:
        return self.stated_unit(column) or "days"


@dataclass(frozen=True, kw_only=True)
class CoxSettings:
    alpha: list[float] | None = option(
        None, "The ridge penalty, as in scikit-survival. Validation chooses among several. Default: 1e-4 to 1e2."
    )
    bin_days: float = option(180, "The length in days of the bins to which times are rounded.")
    horizon_years: float = option(2, "The time at which the Brier score is measured. It is rounded to whole bins.")

    def __post_init__(self) -> None:
        require(self, "alpha", all(1e-8 <= alpha <= 1e8 for alpha in self.alphas), "from 1e-8 to 1e8")
        require(self, "bin_days", 1 <= self.bin_days <= 3650, "from 1 to 3650")
        require(self, "horizon_years", 0 < self.horizon_years <= 100 and self.horizon_bin >= 1, "one bin or more")

    @property
    def alphas(self) -> list[float]:
        return sorted(set(self.alpha or ALPHAS))

    @property
    def horizon_bin(self) -> int:
        return round(self.horizon_years * DAYS_IN["years"] / self.bin_days)

    @property
    def horizon_days(self) -> float:
        return self.horizon_bin * self.bin_days


@dataclass(frozen=True, kw_only=True)
class ClusterSearchSettings(ClusterSettings):
    k: list[int] | None = option(None, "The number of clusters. Validation chooses among several. Default: 50.")  # type: ignore[assignment]
    method: list[str] | None = option(None, "gmm or kmeans. If you give both, validation chooses. Default: gmm.")  # type: ignore[assignment]
    seed: int = 0  # The --seed of the splits is also that of the clusters.

    def __post_init__(self) -> None:
        self.candidates()

    def candidates(self) -> list[ClusterSettings]:
        """The settings of every combination of --k and --method."""
        shared = {each.name: getattr(self, each.name) for each in fields(ClusterSettings)}
        del shared["k"], shared["method"]
        listed = product(sorted(self.k or [ClusterSettings.k]), self.method or [ClusterSettings.method])
        return [ClusterSettings(**shared, k=k, method=method) for k, method in dict.fromkeys(listed)]  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class SurvivalSplitSettings(SplitSettings):
    label: str | None = option(None, "The column to balance across the folds. By default, the --event column.")


@dataclass(frozen=True, kw_only=True)
class BaselineSettings:
    baselines: str = comma_separated(
        "quick",
        f"The baselines to compare with: quick, all, none, or a comma-separated list of {', '.join(BASELINES)}.",
    )
    stage_column: str | None = option(None, "The column of stages. By default, stage or TCGA's or CPTAC's column.")
    age_column: str | None = option(None, "The column of ages in years. By default, age or a similar name.")
    sex_column: str | None = option(None, "The column of sexes. By default, sex or gender.")
    scanner_column: str | None = option(None, "The column of scanners. By default, scanner.")

    def __post_init__(self) -> None:
        is_known = set(self.listed) <= {"quick", "all", "none", *BASELINES}
        require(self, "baselines", is_known, f"quick, all, none or some of {', '.join(BASELINES)}")

    @property
    def listed(self) -> list[str]:
        return [name.strip().casefold() for name in self.baselines.split(",")]

    @property
    def wanted(self) -> list[str]:
        listed = set(self.listed)
        if "quick" in listed:
            listed.update(QUICK)
        if listed.intersection(ATTENTION):
            listed.update((BATCH, LINEAR))  # An attention model is always shown beside these two.
        return [name for name in BASELINES if listed & {name, "all"}]


@dataclass(frozen=True, kw_only=True)
class NeuralSettings:
    """The options of the DeepSurv and NN-Surv baselines."""

    baseline_arch: str = option("inception_v4", "The timm model of the baselines that learn from tiles.")
    baseline_pretrained: bool = option(False, "Start --baseline-arch from timm's pretrained weights.")
    baseline_weights: StrPath | None = option(None, "Start --baseline-arch from this weights file.")
    baseline_size: int | None = option(
        None, "The input size of --baseline-arch in pixels. By default, the run's tile size."
    )
    baseline_tiles: int = option(32, "The number of tiles that the tile baselines draw from each slide in an epoch.")
    baseline_bag: int = option(512, "The number of tiles that the attention baselines draw from a patient in a step.")
    baseline_batch: int = option(64, "The batch size: tiles, or patients for the attention baselines.")
    baseline_epochs: int = option(30, "The maximum number of epochs of each neural baseline.")
    baseline_patience: int = option(5, "Stop after this many epochs without a lower validation loss.")
    baseline_learning_rate: float | None = option(
        None, "Adam's learning rate. By default 0.001, or 0.0001 with pretrained weights."
    )

    def __post_init__(self) -> None:
        for name in ("baseline_tiles", "baseline_bag", "baseline_epochs", "baseline_patience"):
            require(self, name, getattr(self, name) >= 1, "1 or more")
        require(self, "baseline_batch", self.baseline_batch >= 2, "2 or more")
        size, rate = self.baseline_size, self.baseline_learning_rate
        require(self, "baseline_size", size is None or 8 <= size <= MAX_SIZE, f"from 8 to {MAX_SIZE}")
        require(self, "baseline_learning_rate", rate is None or 0 < rate <= 1, "above 0, and 1 at most")

    @property
    def is_pretrained(self) -> bool:
        """A timm name with a tag, such as resnet18.a1_in1k, asks for those weights."""
        return bool(self.baseline_pretrained or self.baseline_weights) or "." in self.baseline_arch


@dataclass(frozen=True)
class SurvivalConfig(
    JobConfig,
    OutcomeSettings,
    CoxSettings,
    SurvivalSplitSettings,
    ClusterSearchSettings,
    BaselineSettings,
    NeuralSettings,
    RegionSettings,
    CohortSettings,
):
    runs: StrPath | Sequence[StrPath] = argument("The run folder, or one run for each split, in order.")
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    model: StrPath | None = option(None, "Score the run with the final model of this earlier result.")
    against: StrPath | Sequence[StrPath] | None = option(None, "An earlier result on the same splits to compare with.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if self.model:
            reason = "--model scores one run, and fits nothing"
            self.refuse(
                reason,
                CoxSettings,
                ClusterSearchSettings,
                SurvivalSplitSettings,
                BaselineSettings,
                NeuralSettings,
                "splits",
                "against",
            )
            if len(as_list(self.runs)) > 1:
                raise InputError(f"{reason}; leave out the second run")
            if not as_list(self.table) and (self.time or self.strata or self.where):
                raise InputError("--time, --strata and --where name columns of a table; give --table too")
        elif not (as_list(self.table) and self.time):
            raise InputError("fitting needs outcomes; give --table, --time and --event, or --model to score a run")
        elif self.splits:
            self.refuse("--splits already says which patients are tested", SurvivalSplitSettings, allow=["seed"])
        elif len(as_list(self.runs)) > 1:
            raise InputError("each of several runs belongs to one split; give the --splits that their pretraining used")
