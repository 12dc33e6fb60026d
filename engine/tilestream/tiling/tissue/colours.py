"""Sorts an overview's pixels by what they absorb, relative to the slide's glass."""

import numpy as np
from numpy.typing import NDArray

from tilestream_kernels.caches import jit

from ...core.arrays import Pixels
from .glass import Colour

CLEAR = 0
FAINT = 1
"""A trace of pink, as where the wall of a fat cell crosses a pixel."""
GREY = 2
TINTED = 3
"""Weakly coloured, but not as eosin would: pale counterstain, or glue."""
STAINED = 4
RED = 5
"""Blood or red ink."""
BLUE_GREEN = 6
BLACK = 7


def classify(pixels: Pixels, glass: Colour) -> Pixels:
    densities = np.log(np.array(glass)[:, None] / np.maximum(np.arange(256), 1)).astype(np.float32)
    return _classify(pixels.reshape(-1, 3), densities).reshape(pixels.shape[:2])


@jit()
def _classify(pixels: Pixels, densities: NDArray[np.float32]) -> Pixels:
    classes = np.empty(len(pixels), np.uint8)
    for i in range(len(pixels)):
        red, green, blue = densities[0, pixels[i, 0]], densities[1, pixels[i, 1]], densities[2, pixels[i, 2]]
        most, mean = max(red, green, blue), (red + green + blue) / 3
        chroma = most - min(red, green, blue)
        if most - chroma > 1.9:
            classes[i] = BLACK
        elif most < 0.035 or chroma < max(0.028, 0.015 + 0.2 * mean):
            if mean > 0.8:
                classes[i] = BLACK
            elif mean > 0.08:
                classes[i] = GREY
            else:
                classes[i] = FAINT if green > 0.012 and green - red > 0.008 else CLEAR
        # Haematoxylin absorbs red about as much as green, and some blue. Blue and green inks do not.
        elif (
            red > 1.3 * green + 0.04
            or (red > 0.9 * green and green > 0.6 and blue < (0.33 if green > 1.5 else 0.25) * green)
            or (red > 1.1 * green + 0.04 and blue > 0.75 * green)
        ):
            classes[i] = BLUE_GREEN
        elif green > 0.3 and red < 0.3 * green and blue > 0.75 * green:
            classes[i] = RED
        else:
            classes[i] = STAINED if green == most or chroma > 0.2 else TINTED
    return classes
