"""The result of `cluster`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import pandas as pd

from ...core.arrays import Indices
from ...core.notation import counted
from ...runs.results.reader import Result
from ..common.atlas import BEST_TILES, ResultWithClusters, sample_tiles
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Heading,
    Legend,
    Picture,
    Section,
    Text,
    cautions,
    collapsed,
    method_block,
)
from ..common.clustering.model import Convergence
from ..common.figures import chart_content, palette
from .charts import chart_proportions, chart_umap

_EXPANDED_CLUSTERS, _MAX_CLUSTERS_SHOWN, _MAX_MAPS_SHOWN = 6, 100, 24
_ONE_SLIDE_FRACTION, _MIN_SLIDES_FOR_CAUTION = 0.8, 5
_ABOUT_PROPORTIONS = "Each row is a slide, and each column is the proportion of its tiles in one cluster."
_ABOUT_UMAP = (
    "Each dot is a tile, and similar tiles lie close together (UMAP). If each slide forms a separate group, the "
    "features may reflect staining and scanning more than the tissue."
)


class FitSummary(Convergence):
    """The number of slides and tiles that the model was fitted on, and how the fit ended."""

    slides: int
    tiles: int


class ClusterFacts(TypedDict):
    """What `cluster` adds to the manifest."""

    tiles: int
    slides: int
    failed_slides: int
    dimensions: int
    explained_variance: float | None
    fit: FitSummary
    maps: list[str]
    notes: list[str]
    cohort_notes: NotRequired[list[str]]


class _StoredSettings(TypedDict):
    k: int
    method: str


class ClusterResult(ResultWithClusters):
    """The clusters of a run's tiles. Pass it as `model` to apply the clusters to another run."""

    _model_file, _first_prefix = "model.safetensors", ""

    @property
    def proportions(self) -> pd.DataFrame:
        """A row for each slide, with its mean posterior of cluster N in the column `cluster_N`."""
        return self.table("shares.csv")

    @property
    def clusters(self) -> pd.DataFrame:
        """A row for each cluster, with its numbers of tiles and slides and the slide that has most of its tiles."""
        return self.table("clusters.csv", ["main_slide"])

    @property
    def best_tiles(self) -> pd.DataFrame:
        """The slide and the coordinates of the most typical tiles of each cluster."""
        return self.table(BEST_TILES)

    @property
    def failure(self) -> str:
        failed = self._facts["failed_slides"]
        return f"{failed} of the slides could not be read; see {self.path / 'left_out.csv'}" if failed else ""

    @property
    def _facts(self) -> ClusterFacts:
        return cast(ClusterFacts, self.facts)

    @property
    def _settings(self) -> _StoredSettings:
        return self.facts["settings"]

    def summary(self) -> str:
        facts, fit = self._facts, self._facts["fit"]
        lines = [
            f"{self._settings['k']} clusters in {facts['dimensions']} dimensions, "
            f"fitted on {fit['tiles']:,} tiles of {fit['slides']:,} slides",
            *facts.get("cohort_notes", []),
            *(f"note: {note}" for note in facts["notes"]),
            f"{facts['tiles']:,} tiles of {facts['slides']:,} slides assigned; see {self.path}",
        ]
        return "\n".join(lines)

    def section_among(self, results: Sequence[Result]) -> Section:
        facts, clusters, prefix = self._facts, self.clusters, self._prefix(results)
        method = "A Gaussian mixture" if self._settings["method"] == "gmm" else "k-means"
        finding = (
            f"Without any diagnosis, {counted(facts['tiles'], 'tile')} of {counted(facts['slides'], 'slide')} were "
            f"grouped into {counted(self._settings['k'], 'cluster')} of similar tissue. The largest, "
            f"Cluster {prefix}{clusters.cluster[clusters.share.idxmax()]}, has {clusters.share.max():.0%} of the tiles."
        )
        blocks = cautions(facts["notes"])
        on_one_slide = clusters.cluster[clusters.main_slide_share >= _ONE_SLIDE_FRACTION]
        if len(on_one_slide) and facts["slides"] >= _MIN_SLIDES_FOR_CAUTION:
            names = ", ".join(f"{prefix}{each}" for each in on_one_slide)
            blocks.append(
                Caution(
                    f"These clusters have {_ONE_SLIDE_FRACTION:.0%} or more of their tiles on one slide, and may show "
                    f"its stain or an artefact rather than a kind of tissue: {names}."
                )
            )
        if prefix:
            names = f"{prefix}0, {prefix}1 and so on"
            blocks.append(Text(f"This is another fit, so its clusters are called {names}. Its files give the numbers."))
        about = (
            f"{method} was fitted on the features of the tiles of {counted(facts['fit']['slides'], 'slide')}. The "
            "clusters are numbered from 0, starting with the largest. Look at their tiles to see what they show."
        )
        blocks += [*self._atlas(clusters, prefix, self._overlaps(results)), *self._maps(prefix), self._charts(prefix)]
        return Section("Clusters", finding, [*blocks, method_block(self, about, *facts.get("cohort_notes", []))])

    def _sample(self) -> pd.DataFrame:
        def tiles_of(slide_id: str) -> tuple[Indices, Indices]:
            with np.load(self.path / f"tiles/{slide_id}.npz") as stored:
                return stored["coords"], stored["clusters"]

        return sample_tiles(self.proportions.slide_id.tolist(), tiles_of)

    def _atlas(self, clusters: pd.DataFrame, prefix: str, overlaps: dict[int, str]) -> list[Block]:
        captions = {
            row.cluster: f"Cluster {prefix}{row.cluster}: {row.share:.1%} of the tiles, on "
            f"{counted(row.slides, 'slide')}.{overlaps.get(row.cluster, '')}"
            for row in clusters.head(_MAX_CLUSTERS_SHOWN).itertuples()
        }
        if not (rows := self._typical_tiles(captions, palette(len(clusters)).tolist())):
            return []
        rest = list[Block](rows[_EXPANDED_CLUSTERS:])
        summary = counted(len(rest), "smaller cluster")
        if beyond := len(clusters) - len(captions):
            rest.append(Text(f"The {beyond:,} smallest clusters are not shown. See {self.path.name}/atlas."))
        return [
            Heading("The most typical tiles of each cluster"),
            *rows[:_EXPANDED_CLUSTERS],
            *collapsed(summary, rest),
        ]

    def _maps(self, prefix: str) -> list[Block]:
        names, colours = self._facts["maps"][:_MAX_MAPS_SHOWN], palette(self._settings["k"]).tolist()
        if not names:
            return []
        legend = Legend({f"Cluster {prefix}{number}": colour for number, colour in enumerate(colours)})
        maps = [Picture(self.path / f"maps/{name}.jpg", name, 250, most_pixels=1000) for name in names]
        return [Collapsed(f"The clusters on {len(maps)} of the {self._facts['slides']:,} slides", [legend, *maps])]

    def _charts(self, prefix: str) -> Collapsed:
        """The stored charts have no prefix, so they are drawn again if the page needs one."""
        proportions: Path | bytes = self.path / "shares.png"
        umap: Path | bytes = self.path / "umap.png"
        has_umap = "umap.png" in self.facts["files"]
        if prefix:
            table = self.proportions
            values = table.filter(like="cluster_").to_numpy()
            proportions = chart_content(chart_proportions, table.slide_id.tolist(), values, prefix)
            if has_umap:
                umap = chart_content(chart_umap, self.table("umap.csv"), self._settings["k"], prefix)
        charts = [Picture(proportions, _ABOUT_PROPORTIONS, 900), *[Picture(umap, _ABOUT_UMAP, 1000)] * has_umap]
        return Collapsed("How the slides differ", charts)
