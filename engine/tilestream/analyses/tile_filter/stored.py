"""A fitted filter, and the patients that it has seen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...runs.results.reader import Result
from ...runs.run import Record, Run
from .head import Head
from .tuned import Tuned

FILE = "model.safetensors"
THRESHOLD = 0.5


@dataclass(frozen=True)
class Filter:
    classifier: Head | Tuned
    threshold: float
    fitted_on: dict[str, list[str]]
    """`patients`, their `slides`, and the fingerprints of those as `contents`."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = Result(folder, "filter", as_model=True).path / FILE
        facts = read_facts(file, "filter", "filter")
        kind = Tuned if facts["classifier"]["arch"] else Head
        return cls(kind(read_tensors(file), facts["classifier"]), facts["threshold"], facts["fitted_on"])

    def save(self, folder: Path) -> None:
        facts = {"classifier": self.classifier.facts, "threshold": self.threshold, "fitted_on": self.fitted_on}
        write_tensors(folder / FILE, self.classifier.tensors, {"filter": facts})

    def seen(self, run: Run, records: list[Record], patient_of: dict[str, str]) -> set[str]:
        """The slides of the patients that it learnt from, under whatever name."""
        known = {kind: {name.casefold() for name in names} for kind, names in self.fitted_on.items()}
        patients = known["patients"] | {
            patient_of[each["slide_id"]].casefold()
            for each in records
            if each["slide_id"].casefold() in known["slides"]
            or not known["contents"].isdisjoint(run.fingerprints(each))
        }
        return {slide for slide, patient in patient_of.items() if patient.casefold() in patients}


def fitted_on(run: Run, patients: set[str], records: list[Record], patient_of: dict[str, str]) -> dict[str, list[str]]:
    """With their unlabelled slides too, as no table may say whose those are when the filter is applied."""
    own = [record for record in records if patient_of[record["slide_id"]] in patients]
    contents = sorted({each for record in own for each in run.fingerprints(record)})
    return {"patients": sorted(patients), "slides": [record["slide_id"] for record in own], "contents": contents}
