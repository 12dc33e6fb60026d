"""Calls that never return must cost neither the pools, nor a buffer, nor a CUDA graph, nor the exit."""

import subprocess
import sys
import threading
from concurrent.futures import wait

import pytest

from tilestream.core import devices, hung_calls
from tilestream.core.daemon_pool import DaemonCall, unfinished_calls
from tilestream.core.host_memory import host_bytes
from tilestream.core.threads import core_count, run_in_threads


@pytest.fixture
def unblocked():
    event = threading.Event()
    yield event
    event.set()


def test_an_abandoned_call_frees_the_pool_but_keeps_its_buffer(unblocked):
    stuck, started = threading.Semaphore(0), []

    def fill():
        buffer = host_bytes(4 << 20).numpy()

        def work(start, _):
            started.append(start)
            stuck.release()
            unblocked.wait()
            buffer[:] = 1

        run_in_threads(4 * core_count(), work)

    call, other = DaemonCall(fill).start(), DaemonCall(lambda: run_in_threads(8, min))
    assert all(stuck.acquire(timeout=30) for _ in range(core_count()))
    assert wait([other.start()], 0.1).not_done
    call.abandon()
    other.result(30)
    buffers = [host_bytes(4 << 20).zero_() for _ in range(9)]
    unblocked.set()
    assert call.exception(30) and len(started) == core_count()
    assert not any(buffer.any() for buffer in buffers)


def test_a_graph_capture_does_not_wait_for_an_overdue_call(unblocked):
    entered = threading.Event()

    def plan():
        with devices.CPU.side_stream(0):
            entered.set()
            unblocked.wait()

    def capture():
        with devices._side_stream_users.excluded():
            pass

    call = DaemonCall(plan).start()
    entered.wait()
    capturing = DaemonCall(capture).start()
    assert wait([capturing], 0.1).not_done
    call.mark_overdue()
    capturing.result(30)


def test_only_so_many_calls_are_left_to_hang(unblocked, monkeypatch):
    monkeypatch.setattr(hung_calls, "HUNG_SECONDS", 0.3)
    monkeypatch.setattr(hung_calls, "MAX_CALLS", limit := unfinished_calls() + 20)
    calls = hung_calls.call_each({0: [int, lambda: 5]} | {key: [unblocked.wait, int] for key in range(1, 100)})
    assert calls.pop(0).result() == 5 and not any(call.done() for call in calls.values())
    assert len(calls) == 99 and unfinished_calls() == limit


EXIT = """
import threading
from tilestream.core import daemon_pool
from tilestream.core.hung_calls import Waiter
from tilestream.core.prefetch import prefetch
from tilestream.core.threads import run_in_io_threads

daemon_pool._SECONDS_AT_EXIT = 0.1
stuck = threading.Event()

def hang(*_):
    stuck.set()
    threading.Event().wait()

def chunk(_, number):
    call, waiter = daemon_pool.DaemonCall(lambda: number and run_in_io_threads(4, hang, 4)).start(), Waiter()
    while not waiter.first_done([call]):
        pass

chunks = prefetch(chunk, range(3), 2)
next(chunks)
stuck.wait()
"""


def test_a_program_ends_while_its_reads_hang():
    result = subprocess.run([sys.executable, "-c", EXIT], capture_output=True, text=True, timeout=25)
    assert (result.returncode, result.stderr) == (0, "")
