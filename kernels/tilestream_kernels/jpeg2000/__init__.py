"""Decodes a batch of JPEG 2000 tiles (ITU-T T.800), of any mix of sizes and coding parameters.

The host reads the structure of the streams, in Numba, and the GPU does the rest:

    headers.py     parses boxes and marker segments, and lays out the sub-bands
    packets.py     finds the bytes of each code-block
    schedule.py    divides the work among GPU memory, warps and thread blocks
    blocks.cu      decodes code-blocks to wavelet coefficients
    wavelet.cu     transforms the coefficients to RGB

Numba's cache watches only the file that defines a function. After a change to `jit.py`, or to a constant
that another of these files imports, delete `__pycache__`.
"""

from .decode import decode_jpeg2000

__all__ = ["decode_jpeg2000"]
