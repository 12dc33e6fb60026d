"""Time to an event: how well each model ranks unseen patients, and which tissue goes with the risk."""

from typing import Any

from ...runs.results.reader import Result
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Heading,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    input_notes,
    with_interval,
)
from ..common.result import AnalysisResult

Metrics = dict[str, Any]

_SHOWN_AT_EACH_END, _SHOWN_PATIENTS = 4, 500
_MEASURES = (
    "The tiles were sorted into clusters of like tissue, and a Cox model predicts the event from each patient's share "
    "of each. The C-index is the share of pairs of patients that a model puts in the right order: 0.5 is chance, and "
    "1 is perfect. The Brier score is the squared error of the predicted chance of being free of the event at "
    "{days:g} days: lower is better. Both are taken on patients whom the model had not seen. Brackets hold 95% "
    "intervals, from resampling patients. Those of the C-index, like the log-rank p, allow for the splits sharing "
    "patients."
)
_RATIOS = (
    "One last model was fitted on all patients ({k} clusters, penalty {alpha:.3g}). A ratio compares two "
    "patients who are alike but for 10% of their tissue, which is all of this cluster in one, and an even mix of all "
    "clusters in the other. Above 1 means an earlier event. The penalty draws ratios towards 1, so the intervals come "
    "from a fit with hardly any. One in twenty will exclude 1 by chance. Ratios suggest where to look, and show "
    "no cause. Cluster numbers are this model's own."
)


def section(result: Result) -> Section:
    metrics, settings = result.json("metrics.json"), result.facts["settings"]
    blocks: list[Block] = [Headline(_headline(metrics)), *map(Text, input_notes(result))]
    blocks += map(Caution, metrics["notes"])
    if "models" in metrics:
        blocks += map(Text, filter(None, [_verdict(metrics)]))
        blocks += [Text(_MEASURES.format(days=metrics["horizon_days"])), *_comparison(result, metrics)]
        caption = "Test patients, halved at the median risk of their own split. Ticks are patients last seen then."
        width = 920 if "stage" in metrics["models"] else 520
        blocks += [Heading("Time to the event"), Picture(result.path / "kaplan_meier.png", caption, width)]
    if "trained_in" in result.facts:
        blocks += _scored(result, metrics)
    else:
        blocks += [*_clusters(result, metrics), Heading("Details"), *_details(result, metrics)]
    if metrics["left_out"]:
        reasons = TableBlock(
            ("Reason", "Rows or slides"), list(metrics["left_out"].items()), "excluded.csv names each."
        )
        blocks.append(Collapsed("What was left out", [reasons]))
    return Section(f"Survival: {settings['event']}" if settings["event"] else "Survival: predicted risks", blocks)


def summary(result: Result) -> str:
    """For the terminal."""
    metrics, lines = result.json("metrics.json"), input_notes(result)
    if "scored" in metrics:
        lines.append(f"scored {metrics['scored']:,} patients with {result.facts['trained_in']}")
    if "models" in metrics:
        counts = ", ".join(f"{metrics[name]:,} {name}" for name in ("patients", "slides", "events"))
        header, rows = _model_rows(metrics)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines.append(f"{counts}, {metrics['patients'] - metrics['events']:,} censored; times in {metrics['time_unit']}")
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        lines += [*filter(None, [_verdict(metrics)]), f"risk halves: log-rank p {_p(metrics['log_rank']['p'])}"]
    lines += [f"note: {note}" for note in (*metrics.get("split_notes", ()), *metrics["notes"])]
    lines += [f"left out {count:,}: {reason}" for reason, count in list(metrics["left_out"].items())[:12]]
    return "\n".join([*lines, f"see {result.path}"])


def _headline(metrics: Metrics) -> list[tuple[str, str]]:
    items = [(f"{metrics['scored']:,}", "patients scored")] if "scored" in metrics else []
    if "models" in metrics:
        items += [(_shown(metrics, "c_index", 2), "C-index on unseen patients")]
        items += [(_shown(metrics, "brier", 2), f"Brier score at {metrics['horizon_days']:g} days")]
        items += [(_p(metrics["log_rank"]["p"]), "log-rank p of the risk halves")]
        items += [(f"{metrics[name]:,}", name) for name in ("patients", "events")]
    return items


def _model_rows(metrics: Metrics) -> tuple[list[str], list[list[str]]]:
    models, has_stage = metrics["models"].values(), "stage" in metrics["models"]
    rows = [
        [each["title"], _shown(each, "c_index"), _shown(each, "brier")]
        + [_shown(each.get("minus_stage"), "c_index")] * has_stage
        for each in models
    ]
    return ["Model", "C-index", "Brier score"] + ["C-index gain over stage"] * has_stage, rows


def _verdict(metrics: Metrics) -> str:
    def beside(interval: list[float | None], level: float, other: str) -> str:
        low, high = (level if each is None else each for each in interval)
        return f"{'better than' if low > level else 'worse than' if high < level else 'hard to tell from'} {other}"

    found = [beside(metrics["c_index_interval"], 0.5, "chance")]
    if difference := metrics["models"]["clusters"].get("minus_stage"):
        found.append(beside(difference["c_index_interval"], 0, "stage"))
    return "" if metrics["c_index"] is None else f"The clusters' ranking of patients is {', and '.join(found)}."


def _comparison(result: Result, metrics: Metrics) -> list[Block]:
    blocks: list[Block] = []
    if len(metrics["models"]) > 1:
        caption = "Dots are means, lines 95% intervals, and grey ticks single splits."
        blocks += [TableBlock(*_model_rows(metrics), "Every model on the same patients and splits.")]
        blocks += [Picture(result.path / "models.png", caption, 840)]
        rows = [
            [each["title"], other, _shown(each[key], "c_index"), _shown(each[key], "brier")]
            for key, other in (("minus_stage", "stage"), ("minus_clusters", "clusters"))
            for each in metrics["models"].values()
            if key in each
        ]
        blocks.append(Collapsed("Paired differences", [TableBlock(("Model", "Minus", "C-index", "Brier score"), rows)]))
    return blocks


def _clusters(result: Result, metrics: Metrics) -> list[Block]:
    ratios, final = result.table("hazard_ratios.csv"), metrics["final"]
    rows = [
        (
            row.cluster,
            with_interval(row.hazard_ratio, (row.low, row.high)),
            f"{row.mean_share:.1%}",
            row.patients_over_10_points,
        )
        for row in ratios.itertuples()
    ]
    strips: list[Block] = [
        Picture(result.path / name, f"Cluster {number}: hazard ratio {ratio}. Mean share {share}.", 900)
        for number, ratio, share, _ in rows
        if (name := f"atlas/{number}.jpg") in result.facts["files"]
    ]
    blocks: list[Block] = [Heading("Which tissue goes with the risk"), Text(_RATIOS.format(**final))]
    caption = "Dots are the model's ratios, and rings those with hardly any penalty. Lines in colour exclude 1."
    blocks.append(Picture(result.path / "hazard_ratios.png", caption, 500))
    if rest := strips[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END]:
        strips[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [Collapsed(f"The {len(rest)} clusters between", rest)]
    if strips:
        blocks += [Text("Each cluster's most typical tiles, from the highest ratio to the lowest."), *strips]
    header = ("Cluster", "Hazard ratio", "Mean share", "Patients with 10% or more")
    caption = "Where few patients have 10% of a cluster, its ratio reaches beyond the data."
    return [*blocks, Collapsed("The ratios as a table", [TableBlock(header, rows, caption)])]


def _details(result: Result, metrics: Metrics) -> list[Block]:
    titles = {"split": "Split", "train": "Training", "val": "Validation", "test": "Test", "test_events": "Test events"}
    titles |= {"k": "Clusters", "method": "Method", "alpha": "Penalty", "c_index": "C-index", "brier": "Brier score"}
    rows = [[split[key] for key in titles] for split in metrics["splits"]]
    notes = [Text(f"{note[0].upper()}{note[1:]}.") for note in metrics["split_notes"]]
    blocks: list[Block] = [Collapsed("Each split", [TableBlock(list(titles.values()), rows), *notes])]
    if len(metrics["sweep"]) > 1:
        header = ("Clusters", "Method", "Validation C-index", "Test C-index", "Test Brier score")
        rows = [
            [s["k"], s["method"], s["val_c_index"], _shown(s, "c_index"), _shown(s, "brier")] for s in metrics["sweep"]
        ]
        caption = "Each split chose by its own validation patients. To choose by the test columns would flatter."
        blocks.append(Collapsed("Numbers of clusters, and methods", [TableBlock(header, rows, caption)]))
    if "batches.csv" in result.facts["files"]:
        columns = ("Factor", "Group", "Patients", "Years followed", "Events", "Expected", "Log-rank p of the factor")
        table = TableBlock(columns, result.table("batches.csv", ["group"]).to_numpy().tolist())
        blocks.append(Collapsed("Events by site, scanner and preparation", [table]))
    return blocks


def _scored(result: Result, metrics: Metrics) -> list[Block]:
    scores = result.table("scores.csv").nlargest(_SHOWN_PATIENTS, "risk")
    rows = [(row.patient_id, row.tiles, row.percentile, f"{row.survival:.0%}") for row in scores.itertuples()]
    header = ("Patient", "Tiles", "Percentile among the model's patients", f"Free at {metrics['horizon_days']:g} days")
    caption = f"By the model in {result.facts['trained_in']}, the highest risks first. scores.csv has every patient."
    return [Heading("Predicted risks"), TableBlock(header, rows, caption)]


def _shown(scores: Metrics | None, name: str, digits: int = 3) -> str:
    return with_interval(scores[name], scores[f"{name}_interval"], digits) if scores else "-"


def _p(p: float | None) -> str:
    return "-" if p is None else "< 0.0001" if p < 1e-4 else f"{p:.2g}"


class SurvivalResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
