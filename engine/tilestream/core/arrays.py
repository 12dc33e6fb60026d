"""Names for the array types that the packages pass to each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Floats = NDArray[np.float64]
Arrays = dict[str, NDArray[Any]]
