import numpy as np
import pandas as pd

import tilestream as ts
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import BACKGROUND, EOSIN, HAEMATOXYLIN, TissueStyle, generate_tissue
from tilestream.runs.results.writer import write_result

LOOKS = {"negative": TissueStyle(4.8, 2400, 0.7), "positive": TissueStyle(2.8, 7500, 0.7)}


def tumour_run(folder, training, held_out, looks=LOOKS):
    """A run of so many patients, each with five top tiles of 128 px in their own stain. Also gives those tiles."""
    (folder / "slides").mkdir()
    rows = []
    for number in range(training + held_out):
        label, rng = list(looks)[number % len(looks)], np.random.default_rng(number)
        stains = np.array([HAEMATOXYLIN, EOSIN]) + rng.uniform(-0.04, 0.04, (2, 3))
        pixels = generate_tissue(
            640, 128, 0.5, number, None, stains, np.array(BACKGROUND) - rng.integers(12), [looks[label]]
        )
        write_slide(folder / "slides" / f"s{number}.svs", pixels, 0.5)
        row = {"slide_id": f"s{number}", "patient_id": f"{number:03}", "label": label, "predicted": label}
        row |= {"role": "training" if number < training else "held-out", "correct": 1, "y": 0}
        rows += [row | {"rank": rank + 1, "x": 128 * rank} for rank in range(5)]
    encoder = "tilestream.demo.encoder:small"
    ts.embed(folder / "slides", folder / "run", encoder, size=128, workers=0, device="cpu", quiet=True)
    write_top_tiles(folder / "run" / "heatmaps", tiles := pd.DataFrame(rows), list(looks))
    return folder / "run", tiles


def write_top_tiles(out, tiles, classes=tuple(LOOKS)):
    with write_result(out, "heatmap") as draft:
        draft.table("top_tiles.csv", tiles)
        draft.facts |= {"label": "p16", "classes": classes}
    return out
