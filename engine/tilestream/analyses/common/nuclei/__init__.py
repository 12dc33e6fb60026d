"""Segments and measures nuclei in H&E tiles, and compares groups of tiles. `morphometry` and `translate` use it."""

from typing import Literal

Unit = Literal["patient", "tile"]
"""What a statistical test counts as one observation."""

UNIT_HELP = "Whether the tests count patients or tiles. The paper counted tiles, which makes p values too small."
