"""The result of `survival`: the types of its files, its summary for the terminal, and its section of the report."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from ...core.errors import InputError
from ...core.notation import compared_with, counted, with_interval
from ...core.terminal import format_table
from ...runs.results.reader import Result
from ..common.atlas import BEST_TILES, ResultWithClusters
from ..common.blocks import (
    Block,
    Collapsed,
    Heading,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    cautions,
    collapsed,
    input_notes,
    method_block,
)
from ..common.figures import chart_content
from ..common.mil.result import ModelResult
from ..common.mil.stored import FoldModels
from .ratio_chart import PREFIX, draw_ratios
from .settings import ATTENTION, CLUSTERS, STAGE, TITLES

if TYPE_CHECKING:
    import pandas as pd

    from ..common.mil.network import AttentionMil

# A value that does not exist is NaN while a result is written, and None when it is read.
Interval = list[float | None]


class MetricSummary(TypedDict, total=False):
    c_index: float | None
    c_index_interval: Interval
    brier: float | None
    brier_interval: Interval


class SplitScores(TypedDict):
    c_index: float | None
    brier: float | None


class ModelMetrics(MetricSummary):
    title: str
    variance_factor: float
    splits: list[SplitScores]
    minus_stage: NotRequired[MetricSummary]
    minus_clusters: NotRequired[MetricSummary]
    minus_linear: NotRequired[MetricSummary]
    minus_batch: NotRequired[MetricSummary]


class CoxSplitMetrics(SplitScores):
    split: int
    run: str
    encoder: str
    train: int
    val: int
    test: int
    test_events: int
    k: int
    method: str
    alpha: float
    val_c_index: float | None


class SweepMetrics(MetricSummary):
    k: int
    method: str
    val_c_index: float | None


class LogRankMetrics(TypedDict):
    p: float | None
    nominal_p: float | None
    chi_square: float
    patients: int
    observed: list[float]
    expected: list[float]


class FinalModelChoice(TypedDict):
    k: int
    method: str
    alpha: float
    run: str


class SurvivalMetrics(MetricSummary, total=False):
    """The contents of metrics.json."""

    horizon_days: float
    left_out: dict[str, int]
    notes: list[str]
    # These keys, the C-index and the Brier score exist if there were test patients with outcomes.
    patients: int
    events: int
    slides: int
    time_unit: str
    log_rank: LogRankMetrics
    models: dict[str, ModelMetrics]
    # These keys exist if models were fitted.
    splits: list[CoxSplitMetrics]
    split_notes: list[str]
    sweep: list[SweepMetrics]
    final: FinalModelChoice
    columns: dict[str, str]
    batch_p: dict[str, float]
    # This key exists if a stored model was applied.
    scored: int


class StoredBaselineHazard(TypedDict):
    of_strata: dict[str, float | None]
    of_all: float | None


class StoredCoxModel(TypedDict):
    """The contents of model.json."""

    alpha: float
    centre: list[float]
    coefficients: list[float]
    log_baseline_hazard: StoredBaselineHazard
    fitted_risks: list[float]
    patient_ids: list[str]
    contents: list[str]


class SurvivalFacts(TypedDict, total=False):
    """The keys of the manifest that `survival` writes or reads."""

    settings: dict[str, Any]
    files: dict[str, int]
    run: str
    region_rule: dict[str, str]
    attention_models: dict[str, list[int]]
    """The folds of each attention model that was saved. The best on its validation patients comes first."""
    cluster_prefix: str
    """What precedes the clusters' numbers in hazard_ratios.png. Version 0.3.0 wrote nothing there."""
    trained_in: str
    table_notes: list[str]
    label_notes: list[str]


TILE_SAMPLE = "sampled_tiles.csv"

_MAX_CLUSTERS_SHOWN, _MAX_REASONS = 100, 12
_ABOUT_METRICS = (
    "The tiles were grouped into clusters of similar tissue. A Cox model predicts the event from the proportion of "
    "each cluster in a patient's tissue. The C-index is the fraction of pairs of patients that a model puts in the "
    "right order: 0.5 is chance, and 1 is perfect. The Brier score is the squared error of the predicted probability "
    "of having no event by day {days:g}, so lower is better. Both are measured on patients whom the model had not "
    "seen. The confidence intervals come from resampling patients. The C-index's intervals and the log-rank p are "
    "corrected for the overlap between the splits."
)
_ABOUT_RATIOS = (
    "A final model was fitted on all patients ({k} clusters, penalty {alpha:.3g}). A hazard ratio compares two "
    "patients who differ only in 10% of their tissue. That tissue belongs to this cluster in the first patient, and "
    "is an even mix of all clusters in the second. A ratio above 1 means an earlier event. The penalty shrinks ratios "
    "towards 1, so the intervals come from a second fit with a very small penalty. One interval in twenty excludes 1 "
    "by chance. The ratios show associations, not causes."
)


class SurvivalResult(ModelResult, ResultWithClusters):
    """What `survival` returns: models that were fitted and tested, or the scores of a stored model."""

    _model_file, _first_prefix = "clusters.safetensors", PREFIX

    @cached_property
    def metrics(self) -> SurvivalMetrics:
        """The C-index and the Brier score with their intervals, also for each baseline and each split."""
        return cast(SurvivalMetrics, self.json("metrics.json"))

    @property
    def predictions(self) -> pd.DataFrame:
        """Each model's risk and survival at the horizon, for each test patient of each split."""
        return self.table("predictions.csv", ["model", "stratum"])

    @property
    def scores(self) -> pd.DataFrame:
        """The final model's risk for each patient, with the patient's cluster proportions."""
        return self.table("scores.csv")

    @property
    def hazard_ratios(self) -> pd.DataFrame:
        """The final model's hazard ratio for each cluster, from the highest to the lowest."""
        return self.table("hazard_ratios.csv")

    @property
    def excluded(self) -> pd.DataFrame:
        """The rows and slides that were left out, each with its reason."""
        return self.table("excluded.csv")

    @property
    def trained_in(self) -> str | None:
        """The folder of the stored model that was applied, or None if this result fitted its own models."""
        return self._facts.get("trained_in")

    @property
    def encoders(self) -> str:
        """The names of the encoders whose features the models were fitted on."""
        return ", ".join(dict.fromkeys(split["encoder"] for split in self.metrics["splits"]))

    def fold_models(self, name: str | None = None) -> FoldModels:
        if not (saved := self._facts.get("attention_models")):
            raise InputError(
                f"{self.path} holds no attention model; run `tilestream survival` with --baselines quick,deepsurv-mil"
            )
        if (name := name or next(iter(saved))) not in saved:
            raise InputError(f"{self.path} has no attention model {name!r}; give --model-name {' or '.join(saved)}")
        event = self._facts["settings"]["event"]
        return FoldModels(
            self, TITLES[name], event, ["risk", "survival"], saved[name], partial(_read_model, name), folder=f"{name}/"
        )

    @property
    def _facts(self) -> SurvivalFacts:
        return cast(SurvivalFacts, self.facts)

    def summary(self) -> str:
        metrics, lines = self.metrics, input_notes(self)
        if self.trained_in:
            lines.append(f"scored {metrics['scored']:,} patients with {self.trained_in}")
        if "models" in metrics:
            lines.append(
                f"{metrics['patients']:,} patients, {metrics['slides']:,} slides, {metrics['events']:,} events, "
                f"{metrics['patients'] - metrics['events']:,} censored; times in {metrics['time_unit']}"
            )
            header, rows = self._model_table()
            lines.append(format_table([dict(zip(header, row, strict=True)) for row in rows]))
            for name, model in metrics["models"].items():
                if name in ATTENTION or name.startswith("against-"):
                    gains = ", ".join(f"{other} {_c_index(gain)}" for other, gain in self._differences(model))
                    lines.append(f"{model['title']}: C-index minus {gains}")
            lines += self._conclusion()
            lines.append(f"log-rank p of higher against lower risk: {format_p(metrics['log_rank']['p'])}")
        lines += [f"note: {note}" for note in metrics.get("split_notes", []) + metrics["notes"]]
        lines += [f"left out {count:,}: {reason}" for reason, count in metrics["left_out"].items()][:_MAX_REASONS]
        return "\n".join([*lines, f"see {self.path}"])

    def section_among(self, results: Sequence[Result]) -> Section:
        metrics, method = self.metrics, []
        blocks: list[Block] = [self._headline(), *cautions(metrics["notes"])]
        if "models" in metrics:
            caption = "Test patients, divided at the median risk of their own split. Ticks mark censored patients."
            blocks.append(Picture(self.path / "kaplan_meier.png", caption, 860 if STAGE in metrics["models"] else 480))
            blocks += collapsed("Comparison with other models", self._comparison_blocks())
            method.append(_ABOUT_METRICS.format(days=metrics["horizon_days"]))
        if self.trained_in:
            blocks.append(self._score_block())
        else:
            blocks += self._cluster_blocks(results) + self._detail_blocks()
            method.append(_ABOUT_RATIOS.format(k=metrics["final"]["k"], alpha=metrics["final"]["alpha"]))
        if metrics["left_out"]:
            reasons = list(metrics["left_out"].items())
            table = TableBlock(("Reason", "Rows or slides"), reasons, "excluded.csv lists each of them.")
            blocks.append(Collapsed("What was left out", [table]))
        title = f"Survival: {self._facts['settings']['event'] or 'predicted risks'}"
        return Section(title, self._finding(), [*blocks, method_block(self, *method)])

    def _finding(self) -> str:
        metrics = self.metrics
        if "models" not in metrics:
            return f"A stored model scored {counted(metrics['scored'], 'patient')}. It was not tested on them."
        patients = f"{counted(metrics['patients'], 'unseen patient')} ({counted(metrics['events'], 'event')})"
        if metrics["c_index"] is None:
            return f"There is no C-index, because no two of the {patients} can be compared."
        return (
            f"Cluster proportions ranked {patients} by their risk with a C-index of {_c_index(metrics, 2)}, "
            f"which is {self._comparisons()}."
        )

    def _sample(self) -> pd.DataFrame | None:
        return self.table(TILE_SAMPLE) if self._has(TILE_SAMPLE) else None

    def _headline(self) -> Headline:
        metrics, items = self.metrics, []
        if self.trained_in:
            items.append((f"{metrics['scored']:,}", "patients scored"))
        if "models" in metrics:
            items += [
                (_c_index(metrics, 2), "C-index on unseen patients"),
                (_brier(metrics, 2), f"Brier score at {metrics['horizon_days']:g} days"),
                (format_p(metrics["log_rank"]["p"]), "log-rank p of higher against lower risk"),
                (f"{metrics['patients']:,}", "patients"),
                (f"{metrics['events']:,}", "events"),
            ]
        return Headline(items)

    def _model_table(self) -> tuple[list[str], list[list[str]]]:
        models = self.metrics["models"]
        header = ["Model", "C-index", "Brier score"]
        rows = [[model["title"], _c_index(model), _brier(model)] for model in models.values()]
        if STAGE in models:
            header.append("C-index gain over stage")
            for row, model in zip(rows, models.values(), strict=True):
                row.append(_c_index(model["minus_stage"]) if "minus_stage" in model else "-")
        return header, rows

    def _conclusion(self) -> list[str]:
        """One sentence that compares the clusters with chance and with stage, if there is a C-index."""
        if self.metrics["c_index"] is None:
            return []
        return [f"The clusters' ranking of patients is {self._comparisons()}."]

    def _comparisons(self) -> str:
        comparisons = [f"{compared_with(self.metrics['c_index_interval'], 0.5)} chance"]
        if gain := self.metrics["models"][CLUSTERS].get("minus_stage"):
            comparisons.append(f"{compared_with(gain['c_index_interval'], 0)} stage")
        return ", and ".join(comparisons)

    def _differences(self, model: ModelMetrics) -> list[tuple[str, MetricSummary]]:
        """The model's paired differences, each with the name of the model that was subtracted."""
        found = {
            "stage": model.get("minus_stage"),
            f"clusters ({self.encoders})": model.get("minus_clusters"),
            "mean slide vectors": model.get("minus_linear"),
            "site and scanner": model.get("minus_batch"),
        }
        return [(other, gain) for other, gain in found.items() if gain]

    def _comparison_blocks(self) -> list[Block]:
        models = self.metrics["models"].values()
        if len(models) == 1:
            return []
        rows = [
            [model["title"], other, _c_index(gain), _brier(gain)]
            for model in models
            for other, gain in self._differences(model)
        ]
        caption = "Dots are means, lines are 95% intervals, and grey ticks are single splits."
        return [
            TableBlock(*self._model_table(), "Every model was tested on the same patients and splits."),
            Picture(self.path / "models.png", caption, 840),
            Collapsed("Paired differences", [TableBlock(("Model", "Minus", "C-index", "Brier score"), rows)]),
        ]

    def _cluster_blocks(self, results: Sequence[Result]) -> list[Block]:
        ratios, prefix, overlaps = self.hazard_ratios, self._prefix(results), self._overlaps(results)
        rows, captions = [], {}
        for position, row in enumerate(ratios.itertuples()):
            ratio, proportion = with_interval(row.hazard_ratio, (row.low, row.high)), f"{row.mean_share:.1%}"
            name, overlap = f"Cluster {prefix}{row.cluster}", overlaps.get(row.cluster, "")
            rows.append((name, ratio, proportion, row.patients_over_10_points))
            if min(position, len(ratios) - 1 - position) < _MAX_CLUSTERS_SHOWN // 2:
                captions[row.cluster] = f"{name}: hazard ratio {ratio}, mean proportion {proportion}.{overlap}"
        about = (
            f"The final model fitted its own clusters, which are called {prefix}0, {prefix}1 and so on. Its files "
            "give only their numbers. A hazard ratio is for 10% more of that tissue, and a ratio above 1 means an "
            "earlier event. These are the typical tiles of the highest and the lowest ratio."
        )
        blocks: list[Block] = [Heading("Which tissue is associated with the risk"), Text(about)]
        tiles = self._typical_tiles(captions)
        if tiles and not self._has(BEST_TILES):
            remedy = (
                "Run `tilestream survival` again to see their positions, their scale and the clusters they overlap."
            )
            blocks.append(Text(f"An earlier version did not record where these tiles lie. {remedy}"))
        blocks += [
            *tiles[:1],
            *tiles[1:][-1:],
            *collapsed(f"{counted(len(tiles) - 2, 'cluster')} in between", tiles[1:-1]),
        ]
        chart: Path | bytes = self.path / "hazard_ratios.png"
        if self._facts.get("cluster_prefix") != prefix:
            chart = chart_content(draw_ratios, ratios, prefix)
        caption = (
            "Dots are the model's ratios, and rings are those with a very small penalty. Black intervals exclude 1."
        )
        header = ("Cluster", "Hazard ratio", "Mean proportion", "Patients with 10% or more")
        table = TableBlock(header, rows, "If few patients have 10% of a cluster, its ratio is an extrapolation.")
        return [*blocks, Collapsed("The hazard ratios of all clusters", [Picture(chart, caption, 540), table])]

    def _detail_blocks(self) -> list[Block]:
        metrics = self.metrics
        splits = [
            {
                "Split": split["split"],
                "Training": split["train"],
                "Validation": split["val"],
                "Test": split["test"],
                "Test events": split["test_events"],
                "Clusters": split["k"],
                "Method": split["method"],
                "Penalty": split["alpha"],
                "C-index": split["c_index"],
                "Brier score": split["brier"],
            }
            for split in metrics["splits"]
        ]
        table = TableBlock(list(splits[0]), [list(split.values()) for split in splits])
        notes = [Text(f"{note[0].upper()}{note[1:].removesuffix('.')}.") for note in metrics["split_notes"]]
        blocks: list[Block] = [Collapsed("Each split", [table, *notes])]
        if len(metrics["sweep"]) > 1:
            header = ["Clusters", "Method", "Validation C-index", "Test C-index", "Test Brier score"]
            rows = [
                [each["k"], each["method"], each["val_c_index"], _c_index(each), _brier(each)]
                for each in metrics["sweep"]
            ]
            caption = (
                "Each split chose on its own validation patients. Choosing by the test columns overstates a score."
            )
            blocks.append(Collapsed("Numbers of clusters, and methods", [TableBlock(header, rows, caption)]))
        if "batches.csv" in self._facts["files"]:
            header = ["Factor", "Group", "Patients", "Years followed", "Events", "Expected", "Log-rank p of the factor"]
            table = TableBlock(header, self.table("batches.csv", ["group"]).to_numpy().tolist())
            blocks.append(Collapsed("Events by site, scanner and preparation", [table]))
        return blocks

    def _score_block(self) -> Collapsed:
        scores, days = self.scores.sort_values("risk", ascending=False), self.metrics["horizon_days"]
        rows = [(row.patient_id, row.tiles, row.percentile, f"{row.survival:.0%}") for row in scores.itertuples()]
        header = ("Patient", "Tiles", "Percentile among the training patients", f"Event-free at {days:g} days")
        caption = f"The highest risks that the model in {self.trained_in} predicts. scores.csv has every patient."
        return Collapsed("Predicted risks", [TableBlock(header, rows, caption)])


def _read_model(name: str, path: Path) -> AttentionMil:
    from .networks import NETWORKS

    return NETWORKS[name].load(path)


def _c_index(metrics: MetricSummary, digits: int = 3) -> str:
    return with_interval(metrics["c_index"], metrics["c_index_interval"], digits)


def _brier(metrics: MetricSummary, digits: int = 3) -> str:
    return with_interval(metrics["brier"], metrics["brier_interval"], digits)


def format_p(p: float | None) -> str:
    if p is None:
        return "-"
    return "< 0.0001" if p < 1e-4 else f"{p:.2g}"
