"""An encoder's output on fixed images. A run stores it to notice when the encoder's code has changed.

Stored runs depend on these images and on the projection, so neither may change. They come from a hash function,
because the libraries' random number generators can change between versions.
"""

import base64
import hashlib

import numpy as np
from numpy.typing import NDArray

# The output is always computed in float32. TF32 convolutions on a GPU change it by about 0.001 of its length.
_TOLERANCE = 0.02
_STORED_VALUES = 64

_BACKGROUND = np.array([242, 240, 244])
_STAINS = np.array([[70, 35, 125], [215, 95, 160]])  # haematoxylin and eosin
_CELLS_PER_SIDE = (7, 29)


def probe_images(size: int) -> NDArray[np.uint8]:
    """[2, size, size, 3]: coarse and fine patches of haematoxylin and eosin, with some grain."""
    images = []
    for cells in _CELLS_PER_SIDE:
        cell = np.arange(size) * cells // size
        amounts = 0.85 * _noise(cells, cells, 2)[cell[:, None], cell] ** 2 + 0.15 * _noise(size, size, 2)
        images.append(_BACKGROUND * np.exp(amounts @ np.log(_STAINS / _BACKGROUND)))
    return np.rint(images).astype(np.uint8)


def summarise_output(features: NDArray[np.float32]) -> str:
    """A random projection of the features, as base64. It approximately preserves lengths and distances."""
    signs = np.where(_noise(_STORED_VALUES, features.size) < 0.5, -1.0, 1.0)
    with np.errstate(invalid="ignore", over="ignore"):
        return base64.b64encode((signs @ features.ravel()).astype("<f4").tobytes()).decode()


def decode_projection(text: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float64)


def same_output(first: str | None, second: str | None) -> bool:
    """Whether two `probe` values come from the same encoder. A missing value, as in older runs, matches any."""
    if first is None or second is None or first == second:
        return True
    one, other = decode_projection(first), decode_projection(second)
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        return bool(np.isfinite(one).all() == np.isfinite(other).all())
    return bool(np.linalg.norm(one - other) <= _TOLERANCE * max(np.linalg.norm(one), np.linalg.norm(other)))


def _noise(*shape: int) -> NDArray[np.float64]:
    """Fixed values from 0 to 1."""
    data = hashlib.shake_128(b"tilestream probe").digest(int(np.prod(shape)))
    return np.frombuffer(data, np.uint8).reshape(shape) / 255
