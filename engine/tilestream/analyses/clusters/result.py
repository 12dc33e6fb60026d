"""Kinds of tiles: what each looks like, where it lies, and which slides have it."""

from typing import Any

from ...runs.results.reader import Result
from ..common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, Text
from ..common.figures import palette
from ..common.result import AnalysisResult

_OPEN_CLUSTERS, _MOST_CLUSTERS, _MOST_MAPS = 10, 100, 24
_ONE_SLIDE_SHARE, _SLIDES_TO_TELL = 0.8, 5


def section(result: Result) -> Section:
    facts, settings, fit = result.facts, result.facts["settings"], result.facts["fit"]
    clusters = result.table("clusters.csv", ["main_slide"]).to_dict("records")
    method = "A Gaussian mixture" if settings["method"] == "gmm" else "k-means"
    blocks: list[Block] = [
        Headline(
            [
                (f"{count:,}", name)
                for count, name in ((settings["k"], "clusters"), (facts["tiles"], "tiles"), (facts["slides"], "slides"))
            ]
        ),
        Text(
            f"{method} grouped the tiles of {fit['slides']:,} slides by how the encoder sees them. It was given no "
            "diagnosis, so a cluster has a number, from the largest down, and what it shows is for you to name."
        ),
        *map(Text, facts.get("cohort_notes", ())),
        *map(Caution, facts["notes"]),
    ]
    narrow = [str(each["cluster"]) for each in clusters if each["main_slide_share"] >= _ONE_SLIDE_SHARE]
    if narrow and facts["slides"] >= _SLIDES_TO_TELL:
        blocks.append(
            Caution(
                f"These clusters have {_ONE_SLIDE_SHARE:.0%} or more of their tiles on one slide, and may show its "
                f"stain or an artefact rather than a kind of tissue: {', '.join(narrow)}."
            )
        )
    return Section("Clusters", [*blocks, *_atlas(result, clusters), *_maps(result), *_charts(result)])


def _atlas(result: Result, clusters: list[dict[str, Any]]) -> list[Block]:
    strips = [
        Picture(
            path, "Cluster {cluster}: {share:.1%} of tiles, on {slides:,} of the slides".format(**each), 900, colour
        )
        for each, colour in zip(clusters[:_MOST_CLUSTERS], palette(len(clusters)).tolist(), strict=False)
        if (path := result.path / f"atlas/{each['cluster']}.jpg").exists()
    ]
    rest = strips[_OPEN_CLUSTERS:]
    blocks: list[Block] = [Heading("The most typical tiles of each cluster"), *strips[:_OPEN_CLUSTERS]]
    return blocks * bool(strips) + [Collapsed(f"{len(rest)} smaller clusters", rest)] * bool(rest)


def _maps(result: Result) -> list[Block]:
    maps = [Picture(result.path / f"maps/{name}.jpg", name, 220) for name in result.facts["maps"][:_MOST_MAPS]]
    key = f"{len(maps)} of the {result.facts['slides']:,} slides. Each tile has its cluster's colour."
    return [Heading("Where they lie"), Picture(result.path / "maps/key.png", key, 900), *maps] if maps else []


def _charts(result: Result) -> list[Block]:
    captions = {
        "shares.png": "Each row is a slide, and each column a cluster's share of its tiles.",
        "umap.png": "Each dot is a tile, and tiles that look alike lie close (UMAP). If each slide keeps to an island "
        "of its own, the features may tell more of staining and scanning than of the tissue.",
    }
    charts = [
        Picture(result.path / name, caption, 900) for name, caption in captions.items() if name in result.facts["files"]
    ]
    return [Heading("How the slides differ"), *charts]


class ClusterResult(AnalysisResult):
    def summary(self) -> str:
        notes = [*self.facts["cohort_notes"], *(f"note: {note}" for note in self.facts["notes"])]
        facts, counted = self.facts, "{tiles:,} tiles of {slides:,} slides".format_map
        fitted = (
            f"{facts['settings']['k']} clusters in {facts['dimensions']} dimensions, fitted on {counted(facts['fit'])}"
        )
        return "\n".join([fitted, *notes, f"{counted(facts)} assigned; see {self.path}"])

    def section(self) -> Section:
        return section(self)

    @property
    def failure(self) -> str:
        failed = self.facts["failed_slides"]
        return f"{failed} slides failed; see {self.path}" if failed else ""
