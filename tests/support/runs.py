from dataclasses import asdict

import numpy as np

from tilestream.runs.writer import RunWriter
from tilestream.stream.slide_report import SlideReport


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
