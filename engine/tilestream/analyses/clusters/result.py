"""The result of `cluster`."""

from typing import NotRequired, TypedDict, cast

import pandas as pd

from ..common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, Text
from ..common.clustering.model import Convergence
from ..common.figures import palette
from ..common.result import AnalysisResult

_EXPANDED_CLUSTERS, _MAX_CLUSTERS_SHOWN, _MAX_MAPS_SHOWN = 10, 100, 24
_ONE_SLIDE_FRACTION, _MIN_SLIDES_FOR_CAUTION = 0.8, 5
_CHART_CAPTIONS = {
    "shares.png": "Each row is a slide, and each column is the proportion of its tiles in one cluster.",
    "umap.png": "Each dot is a tile, and similar tiles lie close together (UMAP). If each slide forms a separate "
    "group, the features may reflect staining and scanning more than the tissue.",
}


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


class ClusterResult(AnalysisResult):
    """The clusters of a run's tiles. Pass it as `model` to apply the clusters to another run."""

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
        return self.table("best_tiles.csv")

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

    def section(self) -> Section:
        facts, clusters = self._facts, self.clusters
        counts = {"clusters": self._settings["k"], "tiles": facts["tiles"], "slides": facts["slides"]}
        method = "A Gaussian mixture" if self._settings["method"] == "gmm" else "k-means"
        blocks: list[Block] = [
            Headline([(f"{count:,}", name) for name, count in counts.items()]),
            Text(
                f"{method} grouped the tiles of {facts['fit']['slides']:,} slides by their features, without any "
                "diagnosis. The clusters are numbered from the largest. Look at their tiles to see what they show."
            ),
        ]
        blocks += map(Text, facts.get("cohort_notes", []))
        blocks += map(Caution, facts["notes"])
        on_one_slide = clusters.cluster[clusters.main_slide_share >= _ONE_SLIDE_FRACTION]
        if len(on_one_slide) and facts["slides"] >= _MIN_SLIDES_FOR_CAUTION:
            blocks.append(
                Caution(
                    f"These clusters have {_ONE_SLIDE_FRACTION:.0%} or more of their tiles on one slide, and may show "
                    f"its stain or an artefact rather than a kind of tissue: {', '.join(map(str, on_one_slide))}."
                )
            )
        return Section("Clusters", blocks + self._atlas(clusters) + self._maps() + self._charts())

    def _atlas(self, clusters: pd.DataFrame) -> list[Block]:
        colours, pictures = palette(len(clusters)).tolist(), []
        for row in clusters.head(_MAX_CLUSTERS_SHOWN).itertuples():
            if (path := self.path / f"atlas/{row.cluster}.jpg").exists():
                caption = f"Cluster {row.cluster}: {row.share:.1%} of tiles, on {row.slides:,} of the slides"
                pictures.append(Picture(path, caption, 900, colours[row.cluster]))
        if not pictures:
            return []
        blocks: list[Block] = [Heading("The most typical tiles of each cluster"), *pictures[:_EXPANDED_CLUSTERS]]
        if rest := pictures[_EXPANDED_CLUSTERS:]:
            blocks.append(Collapsed(f"{len(rest)} smaller clusters", rest))
        return blocks

    def _maps(self) -> list[Block]:
        maps = [Picture(self.path / f"maps/{name}.jpg", name, 220) for name in self._facts["maps"][:_MAX_MAPS_SHOWN]]
        if not maps:
            return []
        caption = f"{len(maps)} of the {self._facts['slides']:,} slides are shown. Each tile has its cluster's colour."
        return [Heading("The clusters on the slides"), Picture(self.path / "maps/key.png", caption, 900), *maps]

    def _charts(self) -> list[Block]:
        blocks: list[Block] = [Heading("How the slides differ")]
        for name, caption in _CHART_CAPTIONS.items():
            if (self.path / name).exists():
                blocks.append(Picture(self.path / name, caption, 900))
        return blocks
