"""A synthetic cohort with a known signal for each study.

p16-positive tumours have small, crowded nuclei and negative ones large, sparse nuclei. The more of a tumour is
necrotic, the sooner it recurs. Stage has a weaker effect, and age has none. Forty genes depend on p16.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import shapely

from ..cohorts.tables import to_csv
from ..core.arrays import Pixels
from ..core.atomic_writes import create_file
from ..core.threads import run_in_threads
from .slides import write_ome_zarr, write_slide
from .synthetic_tissue import BACKGROUND, EOSIN, HAEMATOXYLIN, TissueStyle, generate_tissue, section, smooth_noise

MPP = 0.5

_TUMOURS = {"positive": TissueStyle(2.8, 7500, 0.7), "negative": TissueStyle(4.8, 2400, 0.7)}
_STROMA, _NECROSIS = TissueStyle(2.2, 700, 0.9), TissueStyle(1.3, 5000, 0.4)
_REGION_PIXELS, _TUMOUR_FRACTION = 16, 0.27
_LOG_HAZARD_PER_FRACTION, _MEDIAN_DAYS, _FOLLOW_UP_DAYS = 7.0, 800, (700, 2600)
_GENES, _P16_GENES = 1000, 40
_BLUR_UM, _INK, _INK_UM = 3.0, (30, 60, 170), 80

Variant = Literal["blurred", "pen ink", "OME-Zarr"]


@dataclass(frozen=True)
class Patient:
    number: int
    p16: str
    necrosis: float
    """The necrotic fraction of the tumour."""

    @property
    def slide_id(self) -> str:
        return f"demo-{self.number}"


def write_cohort(
    folder: Path,
    count: int,
    side: int = 2048,
    first: int = 1,
    variants: Mapping[int, Variant] | None = None,
    shape_seed: int = 0,
) -> list[Patient]:
    """Writes `slides/`, `annotations/`, `clinical.csv` and `counts.csv`, for patients numbered from `first`.

    `variants` says how the slides of some patients differ from the others, and `shape_seed` chooses the shapes of the
    sections. Files that exist stay as they are.
    """
    patients = [
        Patient(number, ("negative", "positive")[number % 2], np.random.default_rng([0, number]).uniform(0, 0.7))
        for number in range(first, first + count)
    ]
    for name in ("slides", "annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)

    def write_slides(start: int, stop: int) -> None:
        for patient in patients[start:stop]:
            _write_slide(folder, patient, side, (variants or {}).get(patient.number), shape_seed)

    run_in_threads(count, write_slides)
    columns = "slide_id", "patient_id", "p16", "days", "recurred", "stage", "age", "sex", "planted_necrosis"
    create_file(folder / "clinical.csv", to_csv([columns, *map(_clinical_row, patients)]))
    counts = np.column_stack([_counts(patient) for patient in patients]).tolist()
    genes = ([f"GENE{number + 1}", *row] for number, row in enumerate(counts))
    create_file(folder / "counts.csv", to_csv([["gene", *(patient.slide_id for patient in patients)], *genes]))
    return patients


def _write_slide(folder: Path, patient: Patient, side: int, variant: Variant | None, shape_seed: int) -> None:
    rng, across = np.random.default_rng([1, patient.number]), -(-side // _REGION_PIXELS)
    rows, columns = np.indices((across, across))
    # The tumour grows from a point near the middle, and its necrosis from another.
    core, focus = rng.uniform(0.38, 0.62, (2, 2)) * (across - 1)
    from_core, from_focus = (
        np.hypot(rows - y, columns - x) + 0.04 * across * smooth_noise(rng, across, across, across / 6)
        for x, y in (core, focus)
    )
    is_tumour = from_core <= np.quantile(from_core, _TUMOUR_FRACTION)
    is_necrotic = is_tumour & (from_focus < np.quantile(from_focus[is_tumour], patient.necrosis))
    regions = (is_tumour.astype(np.uint8) + is_necrotic).astype(np.uint8)

    edges = cv2.findContours(is_tumour.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    tumour = shapely.Polygon((max(edges, key=len)[:, 0] + 0.5) * _REGION_PIXELS)
    outline = {"type": "Feature", "geometry": tumour.__geo_interface__}
    outline["properties"] = {"objectType": "annotation", "classification": {"name": "Tumor"}}
    collection = json.dumps({"type": "FeatureCollection", "features": [outline]}).encode()
    create_file(folder / "annotations" / f"{patient.slide_id}.geojson", collection)

    write, extension = (write_ome_zarr, "ome.zarr") if variant == "OME-Zarr" else (write_slide, "svs")
    if not (path := folder / "slides" / f"{patient.slide_id}.{extension}").exists():
        style_map = cv2.resize(regions, None, fx=_REGION_PIXELS, fy=_REGION_PIXELS, interpolation=cv2.INTER_NEAREST)
        stains = np.array([HAEMATOXYLIN, EOSIN]) + rng.uniform(-0.04, 0.04, (2, 3))
        background, cover = np.array(BACKGROUND) - rng.integers(0, 12), section(side, side, shape_seed + patient.number)
        styles = _STROMA, _TUMOURS[patient.p16], _NECROSIS
        pixels = generate_tissue(
            side, side, MPP, patient.number, cover, stains, background, styles, style_map[:side, :side]
        )
        write(path, _with_artefact(pixels, variant), MPP)


def _with_artefact(pixels: Pixels, variant: Variant | None) -> Pixels:
    if variant == "blurred":
        return np.asarray(cv2.GaussianBlur(pixels, (0, 0), _BLUR_UM / MPP))
    if variant == "pen ink":
        centre, radius = len(pixels) // 2, round(0.42 * len(pixels))
        cv2.ellipse(pixels, (centre, centre), (radius, radius), 0, 170, 310, _INK, round(_INK_UM / MPP))
    return pixels


def _clinical_row(patient: Patient) -> list[object]:
    rng = np.random.default_rng([2, patient.number])
    stage, hazard = int(rng.integers(3)), np.exp(_LOG_HAZARD_PER_FRACTION * (patient.necrosis - 0.35))
    recurs_at = rng.exponential(_MEDIAN_DAYS / np.log(2) / hazard / 1.7 ** (stage - 1))
    last_seen = rng.uniform(*_FOLLOW_UP_DAYS)
    outcome = 1 + int(min(recurs_at, last_seen)), int(recurs_at <= last_seen)
    person = "I" * (stage + 1), int(rng.integers(45, 85)), rng.choice(["female", "male"])
    return [patient.slide_id, f"patient-{patient.number}", patient.p16, *outcome, *person, round(patient.necrosis, 3)]


def _counts(patient: Patient) -> np.ndarray:
    genes, rng = np.random.default_rng(3), np.random.default_rng([4, patient.number])
    log_means = genes.normal(4, 2, _GENES)
    log_means[:_P16_GENES] = 5 + genes.choice([-1, 1], _P16_GENES) * (1 if patient.p16 == "positive" else -1)
    return rng.poisson(np.exp(log_means + rng.normal(0, 0.3, _GENES)) * rng.uniform(0.5, 2))
