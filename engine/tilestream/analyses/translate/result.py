"""Held-out tiles as a CycleGAN redraws them in the other class, and what that does to their nuclei."""

from typing import Any

from ...runs.results.reader import Result
from ..common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, Text
from ..common.result import AnalysisResult
from ..morphometry.result import comparison_blocks

_HEADLINES = {"count": "nuclei in a tile", "area": "nuclear area in µm²"}
_WAYS = {
    True: ", toward real {target} tiles' {target_mean:.1f}",
    False: ", not toward real {target} tiles' {target_mean:.1f}",
    None: "",
}


def section(result: Result) -> Section:
    facts, classes = result.facts, result.facts["classes"]
    training, held_out = (result.table(name, ("label",)) for name in ("training_tiles.csv", "tiles.csv"))
    headlines = _headlines(result)
    blocks: list[Block] = [
        Headline(headlines) if headlines else Caution("These tiles are too coarse to measure nuclei in."),
        Text(
            f"A CycleGAN learnt to redraw tiles whose {facts['label']} is {classes[0]} as {classes[1]}, and back, "
            f"from the {len(training):,} tiles that the classifier weighed most in "
            f"{training.patient_id.nunique():,} training patients. What it changes in {len(held_out):,} tiles of "
            f"{held_out.patient_id.nunique():,} other patients shows how the two classes' top tiles differ."
        ),
        Caution(
            "Redrawn tiles are invented, and no evidence about a patient. They show any difference between the two "
            "sets of tiles, stain and scanner included, whether or not the classifier relies on it."
        ),
    ]
    if facts["settings"]["preset"] == "small":
        preview = f"These are the small networks, at {facts['working_mpp']:.2g} µm/px: both rows lack finer detail."
        blocks.append(Caution(preview))
    for name in sorted(set(classes) - set(held_out.label)):
        blocks.append(Caution(f"No held-out patient was correctly predicted as {name}, so one direction is untried."))
    for sheet in facts["sheets"]:
        caption = "Above, held-out tiles of class {label}. Below, the same redrawn as {target}.".format(**sheet)
        blocks.append(Picture(result.path / sheet["file"], caption, 960))
    if headlines:
        blocks += [
            Heading("Nuclei before and after"),
            Picture(result.path / "changes.png", "Each line is a held-out patient's mean."),
            *comparison_blocks(result.table("comparison.csv", ("first", "second"))),
        ]
    losses = Picture(result.path / "losses.png", f"Losses over {facts['steps']:,} steps.", 540)
    blocks.append(Collapsed("Training", [losses]))
    return Section("Translation between classes", blocks)


def summary(result: Result) -> str:
    return "\n".join(
        [*(f"{value} {what}" for value, what in _headlines(result)), f"sheets and tables in {result.path}"]
    )


def _headlines(result: Result) -> list[tuple[str, str]]:
    changes: list[dict[str, Any]] = result.json("metrics.json")["changes"]
    return [
        (
            "{before:.1f} to {after:.1f}".format(**each),
            _HEADLINES[each["measure"]] + (", {label} made {target}" + _WAYS[each["toward"]]).format(**each),
        )
        for each in changes
        if each["measure"] in _HEADLINES and None not in (each["before"], each["after"])
    ]


class TranslateResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
