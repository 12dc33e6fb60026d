"""The host's share of the GPU path, which can be measured without a GPU. All times are CPU time."""

import ctypes
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numba
import numpy as np
import pytest
import torch

import tilestream as ts
from tilestream.core.devices import Device
from tilestream.core.threads import CORES_VARIABLE
from tilestream.storage import native_read
from tilestream.stream.batches import Batch, batches
from tilestream.stream.chunks import render_chunks
from tilestream.stream.plan import SlideJob, start_job
from tilestream.stream.slide_report import SlideReport
from tilestream_kernels import runtime

# A GPU copies images by itself. Tiny ones keep those copies out of the host's time, and change no host code.
IMAGE_SIZE = 2
DROPPED_ONE_IN = 50


@dataclass(frozen=True)
class StubDevice(Device):
    """Host memory, with the chunk sizes and the threads of an 80 GB GPU."""

    def choose(self, *, gpu, cpu):
        return gpu

    def usable_bytes(self, on_cpu=0):
        return 80 << 30


FOCUS_SUMS = np.random.default_rng(0).integers(1 << 32, 1 << 36, (1 << 14, 16, 2))


def at_address(address, count, kind):
    return np.frombuffer((kind * count).from_address(address), kind)


def stub_kernel(module, kernel, device, blocks, threads, words):
    """Do no work, but leave results like a real slide's: every tile decodes, and a few are background."""
    if kernel == "parse":
        at_address(words[4], words[2], ctypes.c_int32)[:] = 0
    elif kernel == "crop":
        at_address(words[7], blocks, ctypes.c_int32)[::DROPPED_ONE_IN] = IMAGE_SIZE**2
        at_address(words[8], 32 * blocks, ctypes.c_int64)[:] = FOCUS_SUMS[:blocks].ravel()


@contextmanager
def cpu_seconds():
    """Measure the block's CPU time in all threads, and the part of it during which the GIL is held.

    A profiling timer interrupts whichever thread is running, and a compiled handler asks whether it has the GIL.
    """
    counts, seconds = np.zeros(2, np.int64), {}
    has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value)
    pointer = numba.extending.intrinsic(
        lambda _, address: (
            numba.types.CPointer(numba.int64)(address),
            lambda context, builder, signature, values: builder.inttoptr(
                values[0], context.get_value_type(signature.return_type)
            ),
        )
    )
    address = counts.ctypes.data

    @numba.cfunc("void(int32)")
    def take_sample(_):
        pointer(address)[has_gil()] += 1

    set_handler = ctypes.CDLL(None).signal
    set_handler(signal.SIGPROF, ctypes.c_void_p(take_sample.address))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    started = time.process_time()
    try:
        yield seconds
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        set_handler(signal.SIGPROF, ctypes.c_void_p(signal.SIG_IGN))
    seconds["all"] = time.process_time() - started
    seconds["gil"] = seconds["all"] * counts[1] / counts.sum()


def test_the_gil_sampler(benchmark, report):
    """One second in Python, then one second in a NumPy function that releases the GIL."""
    values = np.random.default_rng(0).random(1 << 20)

    def half_under_the_gil():
        with cpu_seconds() as seconds:
            for work in (lambda: sum(range(100_000)), lambda: np.sin(values, out=values)):
                end = time.process_time() + 1
                while time.process_time() < end:
                    work()
        return seconds["gil"] / seconds["all"]

    fraction = benchmark.pedantic(half_under_the_gil)
    report("fraction under the GIL", fraction, "0.5")
    assert fraction == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("copies_bytes", [False, True])
def test_host_time_for_each_tile(benchmark, report, monkeypatch, at_20x, copies_bytes):
    """Slides that are planned already, from packing chunks to yielding batches."""
    stream = ts.TileStream(at_20x, stain="vahadane", resize_to=IMAGE_SIZE, device="cpu")
    plan = start_job(0, stream.slides[0], stream.config).plan
    config = replace(stream.config, device=StubDevice(torch.device("cpu"), kernels=True))
    monkeypatch.setattr(runtime, "run", stub_kernel)
    if not copies_bytes:
        monkeypatch.setattr(native_read, "read_runs", lambda *_: 0)

    def microseconds(slides):
        jobs = (SlideJob(index, SlideReport(str(index)), plan) for index in range(slides))
        with cpu_seconds() as seconds:
            events = batches(render_chunks(jobs, config), stream.batch_size, config.device)
            tiles = sum(len(event) for event in events if isinstance(event, Batch))
        assert 0.9 < tiles / (slides * len(plan.selection.coords)) < 1
        return 1e6 * seconds["all"] / tiles, 1e6 * seconds["gil"] / tiles

    microseconds(2)
    total, under_gil = benchmark.pedantic(microseconds, (20 if copies_bytes else 100,))
    report("µs a tile", total, "" if copies_bytes else "3")
    report("µs a tile under the GIL", under_gil, "1")


def test_planning(benchmark, report, monkeypatch, at_20x):
    """The tissue mask and the stain fit of the 46,000 px slide, with decoding, on one core."""
    monkeypatch.setenv(CORES_VARIABLE, "1")
    stream = ts.TileStream(at_20x, stain="vahadane", device="cpu")

    def seconds_a_slide(slides):
        with cpu_seconds() as seconds:
            for _ in range(slides):
                assert start_job(0, stream.slides[0], stream.config).planned_tiles
        return seconds["all"] / slides, seconds["gil"] / slides

    seconds_a_slide(1)
    total, under_gil = benchmark.pedantic(seconds_a_slide, (20,))
    report("ms a slide", 1000 * total, "version 0.3.0's / 3.5")
    report("ms a slide under the GIL", 1000 * under_gil)
