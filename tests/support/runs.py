import json
import os
import shutil
from dataclasses import asdict

import numpy as np

from tilestream.runs.store import chunk_path
from tilestream.runs.writer import RunWriter
from tilestream.stream.slide_report import SlideReport

ADDED_AFTER_0_3_0 = (
    *("checksum", "feature_fingerprint", "pixel_fingerprint", "structure_fingerprint", "mask_checksum", "scene"),
    *("feature_summary", "has_focus", "blurred_fraction", "blurred_tiles", "tissue_detector", "tissue_flags"),
    *("folded_fraction", "left_out_fraction", "stain_strength"),
)


def feature_run(path, features, **encoder):
    """A run without slides: `features` gives each id's rows, which lie on a square grid of 256 px tiles."""
    writer = None
    for slide_id, rows in features.items() if hasattr(features, "items") else features:
        settings = {"size": 256, "mpp": 0.5, "stain": "none", "images": None}
        writer = writer or RunWriter(path, settings, {"name": "made-up", "width": rows.shape[1]} | encoder)
        across = int(np.ceil(np.sqrt(len(rows)))) or 1
        coords = 256 * np.column_stack(np.divmod(np.arange(len(rows)), across)[::-1])
        record = asdict(SlideReport(slide_id)) | {"status": "done" if len(rows) else "empty", "tiles": len(rows)}
        record |= {"width": 256 * across, "height": 256 * across, "slide_mpp": 0.5, "mpp": 0.5, "tile_side": 256.0}
        record |= {"path": None, "source": {"content": slide_id}}
        writer.store(record, coords=coords, features=rows.astype(np.float16))
    return writer.run


def watch_for_redo(run, slide_id):
    """Return a function that tells whether the slide has been stored again since this call."""
    coords = chunk_path(run.store_path(slide_id), "coords")
    os.utime(coords, (1e9, 1e9))  # An old date cannot equal that of a new file, however coarse the clock is.
    return lambda: coords.stat().st_mtime != 1e9


def as_version_0_3_0(run, **changes):
    """Remove from a run what version 0.3.0 did not store. `changes` gives new fields for some slides."""
    for record in run.records():
        old = {name: value for name, value in record.items() if name not in ADDED_AFTER_0_3_0}
        run.record_path(record["slide_id"]).write_text(json.dumps(old | changes.get(record["slide_id"], {})))
        shutil.rmtree(run.store_path(record["slide_id"]) / "focus", ignore_errors=True)
    run.info["encoder"].pop("probe", None)
    for name in ("segmenter", "min_focus"):
        run.info["settings"].pop(name, None)
    (run.path / "run.json").write_text(json.dumps(run.info))
