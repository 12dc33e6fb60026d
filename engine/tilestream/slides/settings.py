"""The choices and bounds that the settings of jobs share with the code that opens slides."""

from typing import Literal

ReaderName = Literal["auto", "cucim", "openslide"]

FINEST, COARSEST = 0.05, 50.0
"""The range of plausible pixel sizes, in µm/px."""
