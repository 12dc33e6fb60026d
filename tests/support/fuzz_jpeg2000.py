"""Runs the host's half of the JPEG 2000 decoder on damaged streams.

NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.support.fuzz_jpeg2000 STREAMS [SEED]
"""

import sys

import numpy as np
import torch

from tests.support import jpeg2000 as j2k
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream_kernels import runtime
from tilestream_kernels.jpeg2000 import decode_jpeg2000

# Small, because a large batch has room to spare in its tables.
_BATCH = 5


def fuzz(count, seed=0):
    (shape, seeds), rng = j2k.fuzzing_seeds(generate_tissue(32, 32)), np.random.default_rng(seed)
    pixels = torch.empty(_BATCH * 3 * np.prod(shape), dtype=torch.uint8)
    for n in range(count // _BATCH):
        host, tiles = j2k.batch([j2k.damaged(seeds[n % len(seeds)], rng) for _ in range(_BATCH)], [shape] * _BATCH)
        decode_jpeg2000(host, torch.tensor(host), tiles, pixels)


if __name__ == "__main__":
    runtime.run = lambda *launch: None
    fuzz(*map(int, sys.argv[1:]))
