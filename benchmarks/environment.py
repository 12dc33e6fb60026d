"""The environment variables through which `make gpu-check` configures the benchmarks. `make bench` reads them too."""

import os
from pathlib import Path

SMALL_VARIABLE = "TILESTREAM_BENCH_SMALL"
REAL_SLIDES_VARIABLE = "TILESTREAM_BENCH_SLIDES"
WORK_VARIABLE = "TILESTREAM_BENCH_WORK"

SMALL = bool(os.environ.get(SMALL_VARIABLE))
"""Whether this is a rehearsal, which uses tiny inputs and only shows that the code runs."""

REAL_SLIDES = Path(os.environ.get(REAL_SLIDES_VARIABLE) or Path(__file__).parents[2] / "shared/data")

WORK = os.environ.get(WORK_VARIABLE)
"""The folder that keeps the slides built from real tiles. Without one, they are temporary."""


def sized(device, *, gpu, cpu, small):
    return small if SMALL else gpu if device == "cuda" else cpu
