"""Decides whether separately stored channels are the red, green and blue of a brightfield image."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError

_REMEDY = "only brightfield images are read, so export it as 8-bit RGB, for example with QuPath or Fiji"
_PRIMARIES = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
_PRIMARY_NAMES = [re.compile(rf"(?<![a-z]){name[0]}({name[1:]})?(?![a-z])") for name in ("red", "green", "blue")]
# Names that a writer gives when it knows nothing about a channel, or knows that it is transmitted light.
_NEUTRAL_NAME = re.compile(r"^(c|ch|channel)?[\W\d_]*$|^c:\d|bright|transm|rgb|\b(bf|tl|h&?e)\b")
_DYE_NAME = re.compile(r"dapi|hoechst|fitc|tritc|texas|alexa|opal|[gr]fp|\bcy ?\d|\baf ?\d")
# Even densely stained tissue is brighter than this, and the background of fluorescence is far darker.
_DARKEST_MEDIAN = 90
_SAMPLES = 12


@dataclass(frozen=True)
class Channel:
    name: str = ""
    colour: tuple[int, ...] | None = None
    """The RGB colour in which the file asks for it to be shown."""
    is_fluorescence: bool = False


def unsupported_channels(count: int, detail: str = "") -> SlideError:
    return SlideError(f"images of {count} separate channels{detail} are not supported; {_REMEDY}")


def rgb_order(channels: Sequence[Channel]) -> list[int]:
    """The positions of red, green and blue among three channels. Raises if the metadata says that they are not."""
    names = [channel.name.strip().lower() for channel in channels]
    listed = f" ({', '.join(' '.join(channel.name.split())[:30] for channel in channels)})" if all(names) else ""
    if any(channel.is_fluorescence for channel in channels) or any(map(_DYE_NAME.search, names)):
        raise unsupported_channels(3, f" of fluorescence{listed}")
    by_name = [at for pattern in _PRIMARY_NAMES for at, name in enumerate(names) if pattern.search(name)]
    if sorted(by_name) == [0, 1, 2]:
        return by_name
    colours = [channel.colour for channel in channels]
    if len(set(names)) == 1 or all(map(_NEUTRAL_NAME.search, names)):
        if set(colours) == set(_PRIMARIES):
            return [colours.index(primary) for primary in _PRIMARIES]
        if len(set(colours)) == 1:
            return [0, 1, 2]
    raise unsupported_channels(3, f" other than red, green and blue{listed}")


def spread(parts: Indices) -> Indices:
    """The few of an image's tiles or strips that are decoded for `require_brightfield`."""
    return parts[np.unique(np.linspace(0, len(parts) - 1, min(len(parts), _SAMPLES)).astype(np.int64))]


def require_brightfield(samples: Iterable[Pixels]) -> None:
    """Check parts of the image, because viewers also label fluorescence channels as red, green and blue."""
    # Some scanners fill what they did not scan with zeros, which tells nothing.
    brightness = [sample[::4, ::4].mean(axis=2).ravel() for sample in samples]
    scanned = [part for part in brightness if part.any()] or brightness
    if scanned and np.median(np.concatenate(scanned)) < _DARKEST_MEDIAN:
        raise unsupported_channels(3, " with a dark background, as in fluorescence,")
