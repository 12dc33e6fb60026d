"""Checks that the tests of several slide formats share."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tilestream as ts
from tilestream.cohorts.slide_list import list_slides
from tilestream.diagnostics.inspect import inspect_slide


def errors(slides):
    return {source.id: inspect_slide(source)["error"] for source in list_slides(slides)}


def assert_streams(path, pixels, device="cpu"):
    """Every tile of the grid equals the pixels that were written."""
    batches = list(ts.TileStream(path, size=200, max_background=1, device=device))
    assert sum(map(len, batches)) == (pixels.shape[0] // 200) * (pixels.shape[1] // 200)
    for batch in batches:
        for image, (x, y) in zip(batch.images.cpu().numpy(), batch.coords.tolist(), strict=True):
            assert np.array_equal(image, pixels[y : y + 200, x : x + 200])


def assert_survives_threads_pickling_and_forking(slide, pixels):
    def is_right(x, own=slide):
        return np.array_equal(own.read(x, 100, 300, 300).numpy(), pixels[100:400, x : x + 300])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(0, 160, 20)))
    assert is_right(0, pickle.loads(pickle.dumps(slide)))
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: answer.send(is_right(50)), daemon=True)
    received, answer = context.Pipe()
    child.start()
    try:
        assert received.poll(60) and received.recv()
    finally:
        child.kill()
        child.join()
