from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import product
from typing import Literal

from ...cohorts.settings import CohortSettings, SlideInputs, SplitSettings, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, as_list, flag, option, require
from ...tiling.settings import MAX_SIZE, RegionSettings
from ..clusters.settings import ClusterSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, SPLITS_HELP, TABLE_HELP

DAYS_IN = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
ALPHAS = [10 ** (half / 2) for half in range(-8, 5)]

CLUSTERS, STAGE, CLINICAL, BATCH = "clusters", "stage", "clinical", "batch"
QUICK = (STAGE, CLINICAL, BATCH)
TITLES = {
    CLUSTERS: "Cluster shares, Cox",
    STAGE: "Stage, Kaplan-Meier",
    CLINICAL: "Stage, age and sex, Cox",
    BATCH: "Site, scanner and tile count, Cox",
    "deepsurv-tiles": "Tiles, DeepSurv",
    "nnsurv-tiles": "Tiles, NN-Surv",
    "deepsurv-mil": "Attention MIL, DeepSurv",
    "nnsurv-mil": "Attention MIL, NN-Surv",
}
BASELINES = tuple(name for name in TITLES if name != CLUSTERS)


@dataclass(frozen=True, kw_only=True)
class OutcomeSettings:
    """How a table says what became of each patient."""

    time: str | None = option(None, "The column of times to the event or, without one, to the last follow-up.")
    event: str | None = option(None, "The column that says whether the event was seen.")
    event_value: list[str] | None = option(None, "What it says for an event, where that is not clear.")
    censored_value: list[str] | None = option(None, "What it says otherwise, if several things.")
    follow_up: str | None = option(None, "The column of times for patients without an event, if not that of --time.")
    time_unit: Literal["days", "weeks", "months", "years"] | None = option(
        None, "By default the unit in the column's name, or else days."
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
        None, "The ridge penalty, as in scikit-survival. Repeat it to choose on validation. Default: 1e-4 to 1e2."
    )
    bin_days: float = option(180, "Times are rounded to bins of this length.")
    horizon_years: float = option(2, "When the Brier score is taken, rounded to whole bins.")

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


@dataclass(frozen=True, kw_only=True)
class ClusterChoices(ClusterSettings):
    k: list[int] | None = option(None, "How many clusters. Repeat it to choose on validation. Default: 50.")  # type: ignore[assignment]
    method: list[str] | None = option(None, "gmm or kmeans. Give both to choose on validation. Default: gmm.")  # type: ignore[assignment]
    seed: int = 0  # the splits' --seed serves for both

    def __post_init__(self) -> None:
        self.candidates(self.seed)

    def candidates(self, seed: int) -> list[ClusterSettings]:
        shared = {each.name: getattr(self, each.name) for each in fields(self)} | {"seed": seed}
        del shared["k"], shared["method"]
        listed = product(sorted(self.k or [ClusterSettings.k]), self.method or [ClusterSettings.method])
        return [ClusterSettings(**shared, k=k, method=method) for k, method in dict.fromkeys(listed)]  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class EventSplits(SplitSettings):
    label: str | None = option(None, "Balance this column across the parts. By default that of --event.")


@dataclass(frozen=True, kw_only=True)
class BaselineSettings:
    baselines: str = option(
        "quick", f"quick, all (with the neural ones), none, or some of {', '.join(BASELINES)}, joined by commas."
    )
    stage_column: str | None = option(None, "The column of stages, if not stage or TCGA's or CPTAC's.")
    age_column: str | None = option(None, "The column of ages in years, if not age or the like.")
    sex_column: str | None = option(None, "The column of sexes, if not sex or gender.")
    scanner_column: str | None = option(None, "The column of scanners, if not scanner.")

    def __post_init__(self) -> None:
        is_known = set(self.listed) <= {"quick", "all", "none", *BASELINES}
        require(self, "baselines", is_known, f"quick, all, none or some of {', '.join(BASELINES)}")

    @property
    def listed(self) -> list[str]:
        return [name.strip().casefold() for name in self.baselines.split(",")]

    @property
    def wanted(self) -> list[str]:
        listed = {*self.listed, *QUICK * ("quick" in self.listed)}
        return [name for name in BASELINES if listed & {name, "all"}]


@dataclass(frozen=True, kw_only=True)
class NeuralSettings:
    """DeepSurv and NN-Surv."""

    baseline_arch: str = option("inception_v4", "The timm model of the baselines that learn from tiles.")
    baseline_pretrained: bool = option(False, "Start it from timm's weights, and not from scratch.")
    baseline_weights: StrPath | None = option(None, "Start it from this weights file.")
    baseline_size: int | None = option(None, "Resize its tiles to so many pixels a side. By default the run's.")
    baseline_tiles: int = option(32, "Tiles that it draws from each slide in an epoch.")
    baseline_bag: int = option(512, "Tiles that the attention baselines draw from a patient for each step.")
    baseline_batch: int = option(64, "Tiles a step, or patients for the attention baselines.")
    baseline_epochs: int = option(30, "Epochs of each neural baseline, at most.")
    baseline_patience: int = option(5, "Stop after so many epochs without a lower validation loss.")
    baseline_learning_rate: float | None = option(None, "Adam's rate: 0.001, or 0.0001 from pretrained weights.")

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
    EventSplits,
    ClusterChoices,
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
    against: StrPath | Sequence[StrPath] | None = option(None, "An earlier result on the same splits, to compare with.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if self.model:
            reason = "--model scores one run, and fits nothing"
            self.refuse(
                reason, CoxSettings, ClusterChoices, EventSplits, BaselineSettings, NeuralSettings, "splits", "against"
            )
            if len(as_list(self.runs)) > 1:
                raise InputError(f"{reason}; leave out the second run")
        elif self.splits:
            self.refuse("--splits already says who is tested", EventSplits, allow=["seed"])
