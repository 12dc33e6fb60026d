"""Kaplan-Meier curves, and forest plots of models and of hazard ratios."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lifelines import KaplanMeierFitter
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from ..common.figures import chart
from .settings import DAYS_IN
from .statistics import Outcomes

Panel = tuple[str, float, dict[str, Outcomes]]
"""A title, the log-rank test's p, and each group's outcomes in days."""

_MOST_CURVES, _MOST_RATIOS = 6, 50
_ROW_INCHES = 0.17


def draw_curves(path: Path, panels: Sequence[Panel]) -> pd.DataFrame:
    """Gives the curves' points."""
    shown = [
        (title, p, {name: own for name, own in groups.items() if len(own)})
        for title, p, groups in panels
        if len(groups) <= _MOST_CURVES
    ]
    rows, points = 1 + max(len(groups) for *_, groups in shown), []
    end = max(own.times.max() for *_, groups in shown for own in groups.values()) / DAYS_IN["years"]
    years = [tick for tick in MaxNLocator(6, steps=(1, 2, 5, 10)).tick_values(0, end) if 0 <= tick <= end]
    with chart(path, 4.6 * len(shown), 3.5 + rows * _ROW_INCHES) as figure:
        grid = figure.subplots(2, len(shown), squeeze=False, height_ratios=(3, rows * _ROW_INCHES))
        for (title, p, groups), (axes, counts) in zip(shown, grid.T, strict=True):
            for row, (name, own) in enumerate(groups.items()):
                points.append(_draw_curve(axes, name, own, f"C{row}", has_band=len(groups) <= 2))
                # A legend would hide curves, so these rows serve as one.
                counts.text(-0.08 * end, row, name, ha="right", va="center", color=f"C{row}", size=9)
                for year in years:
                    at_risk = (own.times >= year * DAYS_IN["years"]).sum()
                    counts.text(year, row, at_risk, ha="center", va="center", color=f"C{row}", size=8)
            test = "" if np.isnan(p) else f" (log-rank p {'< 0.0001' if p < 1e-4 else f'= {p:.2g}'})"
            span = (-0.04 * end, 1.04 * end)
            axes.set(title=title + test, xlabel="Years", ylabel="Share free of the event", ylim=(0, 1.02))
            axes.set(xlim=span, xticks=years)
            counts.set(xlim=span, ylim=(rows - 1.5, -0.5))
            counts.set_title("Patients at risk", loc="left", size=8)
            counts.axis("off")
    return pd.concat(points)


def _draw_curve(axes: Axes, name: str, outcomes: Outcomes, colour: str, has_band: bool) -> pd.DataFrame:
    fitter = KaplanMeierFitter().fit(outcomes.times, outcomes.events)
    free, (low, high) = fitter.survival_function_.iloc[:, 0].to_numpy(), fitter.confidence_interval_.to_numpy().T
    years, is_censored = fitter.timeline / DAYS_IN["years"], fitter.event_table.censored.to_numpy() > 0
    axes.step(years, free, where="post", color=colour)
    axes.plot(years[is_censored], free[is_censored], "|", color=colour, markersize=4, markeredgewidth=0.6)
    if has_band:
        axes.fill_between(years, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    columns = {"group": name, "days": fitter.timeline, "at_risk": fitter.event_table.at_risk.to_numpy()}
    return pd.DataFrame(columns | {"survival": free, "low": low, "high": high})


def draw_models(path: Path, models: dict[str, dict[str, Any]], horizon_days: float) -> None:
    labels = {
        "c_index": "C-index (higher is better)",
        "brier": f"Brier score at {horizon_days:g} days (lower is better)",
    }
    with chart(path, 8.4, 0.8 + 0.32 * len(models)) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (name, label) in zip(panels, labels.items(), strict=True):
            for row, model in enumerate(models.values()):
                of_folds, colour = [each[name] for each in model["splits"]], "0.25" if row else "C0"
                axes.plot(of_folds, [row + 0.22] * len(of_folds), "|", color="0.6", markersize=4)
                axes.plot(model[f"{name}_interval"], (row, row), color=colour)
                axes.plot(model[name], row, "o", color=colour)
            axes.set_xlabel(label)
        panels[0].axvline(0.5, color="0.6", linestyle=":", zorder=0)
        panels[0].set_yticks(range(len(models)), [model["title"][-60:] for model in models.values()])
        panels[0].set_ylim(len(models) - 0.4, -0.6)


def draw_ratios(path: Path, ratios: pd.DataFrame) -> None:
    """`ratios` is sorted. Of many, the two ends are drawn."""
    rows = ratios if len(ratios) <= _MOST_RATIOS else ratios.iloc[np.r_[: _MOST_RATIOS // 2, -_MOST_RATIOS // 2 : 0]]
    with chart(path, 5, 0.9 + _ROW_INCHES * max(len(rows), 6)) as figure:
        axes, places = figure.subplots(), np.arange(len(rows))
        colours = np.select([rows.low > 1, rows.high < 1], ["C1", "C0"], "0.45").tolist()
        axes.hlines(places, rows.low, rows.high, colours, linewidth=1.2)
        axes.scatter(rows.light_ratio, places, 18, "white", edgecolors=colours, linewidths=0.8, zorder=2)
        axes.scatter(rows.hazard_ratio, places, 14, colours, zorder=3)
        axes.axvline(1, color="0.6", linestyle=":", zorder=0)
        axes.set(xscale="log", xlabel="Hazard ratio for 10 points of share", ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(places, [f"Cluster {number}" for number in rows.cluster], size=8)
        if (reach := rows.high.max() / rows.low.min()) < 1000:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if reach > 8 else MaxNLocator(6))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
