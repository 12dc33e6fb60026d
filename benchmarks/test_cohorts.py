"""Selection, tables and splits at cohort scale. Each is timed from its files."""

import json

import numpy as np
import pytest

import tilestream as ts
from tilestream.tiling.regions.regions import RegionSelector, SlideTiles
from tilestream.tiling.settings import RegionSettings


def test_select_200_000_tiles_with_5_000_polygons(benchmark, report, tmp_path):
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 60, endpoint=False)
    coords = 256 * np.indices((500, 400)).reshape(2, -1).T
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    rings = rng.uniform(0, 102_400, (5000, 1, 2)) + circle * rng.uniform(300, 1500, (5000, 1, 1)) * rng.uniform(
        0.8, 1, (5000, 60, 1)
    )
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}} for ring in rings.round(2).tolist()
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    benchmark(
        lambda: RegionSelector(RegionSettings(annotations=tmp_path)).restrict(SlideTiles("a", coords, 256, None, None))
    )
    report("seconds", benchmark.stats["median"], "under 1")


@pytest.mark.parametrize("slides_each", [1, 3])
def test_join_and_split_30_000_slides(benchmark, report, tmp_path, slides_each):
    rng = np.random.default_rng(0)
    patients = [f"TCGA-{rng.integers(256):02X}-{number:04X}" for number in range(30_000 // slides_each)]
    slides = [f"{patient}-01Z-00-DX{n}.{n:08}.svs,{patient}" for patient in patients for n in range(slides_each)]
    (tmp_path / "slides.csv").write_text("\n".join(["slide_id,case_id", *slides]))
    rows = [f"{patient},{rng.choice(['a', 'b', 'c'])},{rng.integers(20, 90)}" for patient in patients]
    (tmp_path / "patients.csv").write_text("\n".join(["patient_id,label,age", *rows]))
    tables = [tmp_path / "slides.csv", tmp_path / "patients.csv"]
    benchmark.pedantic(ts.split, (tables,), {"out": tmp_path / "splits.csv", "where": "age>=25"}, rounds=3)
    report("seconds", benchmark.stats["median"], "under 5")
