"""Scenes for the tests and benchmarks of tissue detection."""

import numpy as np
from PIL import Image

from tilestream.tiling.tissue.overview import Overview

BACKGROUND = 244
HAEMATOXYLIN, EOSIN = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11)
STAINS = {"light green": (0.80, 0.25, 0.55), "Alcian blue": (0.87, 0.46, 0.16), "Pap": (0.75, 0.45, 0.48)}
"""The optical density of each stain in red, green and blue."""


def overview_of(pixels, mpp):
    return Overview(pixels, np.zeros(pixels.shape[:2], bool), 1, mpp)


def recolour(pixels, stain, keep_nuclei=True):
    """Put `stain` in the place of eosin, or of both haematoxylin and eosin."""
    density = np.log(BACKGROUND / np.maximum(pixels, 1).astype(np.float32))
    amounts = np.maximum(density @ np.linalg.pinv([HAEMATOXYLIN, EOSIN]), 0)
    density = amounts @ np.array([HAEMATOXYLIN if keep_nuclei else stain, stain])
    return np.rint(BACKGROUND * np.exp(-density)).astype(np.uint8)


def lung_section(folder, side):
    """A square of `side` by `side` real images of 224 px, at about 1 µm/px."""
    files = np.reshape(sorted(folder.iterdir())[: side * side], (side, side))
    return np.vstack([np.hstack([Image.open(file).convert("RGB") for file in row]) for row in files])
