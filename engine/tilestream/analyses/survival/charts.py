"""Kaplan-Meier curves, and forest plots of the models' metrics and of hazard ratios."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from lifelines import KaplanMeierFitter
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..common.figures import chart
from .result import Interval, ModelMetrics, format_p
from .settings import DAYS_IN
from .statistics import Outcomes

_MAX_CURVES = 6
_ROW_INCHES = 0.17


@dataclass(frozen=True)
class CurvePanel:
    title: str
    log_rank_p: float
    groups: dict[str, Outcomes]
    """The outcomes of each group, in days."""


def draw_curves(path: Path, panels: Sequence[CurvePanel]) -> pd.DataFrame:
    """Draws each panel that has few enough groups, and returns the points of the curves."""
    panels = [panel for panel in panels if len(panel.groups) <= _MAX_CURVES]
    groups_by_panel = [{name: group for name, group in panel.groups.items() if len(group)} for panel in panels]
    rows, points = 1 + max(map(len, groups_by_panel)), []
    end = max(group.times.max() for groups in groups_by_panel for group in groups.values()) / DAYS_IN["years"]
    years = [tick for tick in MaxNLocator(6, steps=(1, 2, 5, 10)).tick_values(0, end) if 0 <= tick <= end]
    limits = (-0.04 * end, 1.04 * end)
    with chart(path, 4.6 * len(panels), 3.5 + rows * _ROW_INCHES) as figure:
        grid = figure.subplots(2, len(panels), squeeze=False, height_ratios=(3, rows * _ROW_INCHES))
        for panel, groups, (axes, counts) in zip(panels, groups_by_panel, grid.T, strict=True):
            for row, (name, group) in enumerate(groups.items()):
                points.append(_draw_curve(axes, name, group, f"C{row}", has_band=len(groups) <= 2))
                # A legend would hide curves, so the rows of counts also serve as the legend.
                counts.text(-0.08 * end, row, name, ha="right", va="center", color=f"C{row}", size=9)
                for year in years:
                    at_risk = (group.times >= year * DAYS_IN["years"]).sum()
                    counts.text(year, row, at_risk, ha="center", va="center", color=f"C{row}", size=8)
            axes.set(title=_panel_title(panel), xlabel="Years", ylabel="Event-free probability", ylim=(0, 1.02))
            axes.set(xlim=limits, xticks=years)
            counts.set(xlim=limits, ylim=(rows - 1.5, -0.5))
            counts.set_title("Patients at risk", loc="left", size=8)
            counts.axis("off")
    return pd.concat(points)


def _panel_title(panel: CurvePanel) -> str:
    if np.isnan(panel.log_rank_p):
        return panel.title
    return f"{panel.title} (log-rank p: {format_p(panel.log_rank_p)})"


def _draw_curve(axes: Axes, name: str, outcomes: Outcomes, colour: str, has_band: bool) -> pd.DataFrame:
    fitter = KaplanMeierFitter().fit(outcomes.times, outcomes.events)
    survival = fitter.survival_function_.iloc[:, 0].to_numpy()
    low, high = fitter.confidence_interval_.to_numpy().T
    years, is_censored = fitter.timeline / DAYS_IN["years"], fitter.event_table.censored.to_numpy() > 0
    axes.step(years, survival, where="post", color=colour)
    axes.plot(years[is_censored], survival[is_censored], "|", color=colour, markersize=4, markeredgewidth=0.6)
    if has_band:
        axes.fill_between(years, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    columns = {"group": name, "days": fitter.timeline, "at_risk": fitter.event_table.at_risk.to_numpy()}
    return pd.DataFrame(columns | {"survival": survival, "low": low, "high": high})


def draw_models(path: Path, models: Sequence[ModelMetrics], horizon_days: float) -> None:
    """Draws one row for each model, and highlights the first."""
    with chart(path, 8.4, 0.8 + 0.32 * len(models)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        for row, model in enumerate(models):
            splits = model["splits"]
            _draw_metric(left, row, model["c_index"], model["c_index_interval"], [each["c_index"] for each in splits])
            _draw_metric(right, row, model["brier"], model["brier_interval"], [each["brier"] for each in splits])
        left.set_xlabel("C-index (higher is better)")
        right.set_xlabel(f"Brier score at {horizon_days:g} days (lower is better)")
        left.axvline(0.5, color="0.6", linestyle=":", zorder=0)
        left.set_yticks(range(len(models)), [model["title"][-60:] for model in models])
        left.set_ylim(len(models) - 0.4, -0.6)


def _draw_metric(axes: Axes, row: int, mean: float | None, interval: Interval, splits: list[float | None]) -> None:
    colour = "0.25" if row else "C0"
    axes.plot(np.array(splits, float), np.full(len(splits), row + 0.22), "|", color="0.6", markersize=4)
    axes.plot(np.array(interval, float), (row, row), color=colour)
    axes.plot(np.array(mean, float), row, "o", color=colour)
