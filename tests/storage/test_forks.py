"""A process is forked while its other threads read slides by URL."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.support.http_server import HttpServer
from tilestream.core import forks

# Each fork comes while another thread holds a lock that the child needs for its own read.
FORKS = """
import faulthandler, importlib.abc, multiprocessing, sys, threading, time
from tilestream.storage.urls import locate

def forked(work, *arguments):
    def child():
        faulthandler.dump_traceback_later(60, exit=True)
        sys.exit(work(*arguments) != expected)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0

def fork_during_import(module, work, url):
    importing = threading.Event()
    class Slow(importlib.abc.MetaPathFinder):
        def find_spec(self, name, *_):
            if name == module and not importing.is_set():
                loader = (spec := importlib.machinery.PathFinder.find_spec(name, *_)).loader
                run = loader.exec_module
                loader.exec_module = lambda *given: (importing.set(), time.sleep(0.2), run(*given))
                return spec
    sys.meta_path.insert(0, Slow())
    results = []
    (thread := threading.Thread(target=lambda: results.append(work(url)))).start()
    assert importing.wait(60)
    forked(work, url)
    thread.join()
    assert results == [expected]

def size(url):
    return locate(url).stat().st_size

def width(url):
    from tilestream.slides.slide import open_slide
    return open_slide(url).width

http, s3, expected = sys.argv[1], sys.argv[2], int(sys.argv[3])
fork_during_import("aiohttp", size, http)
fork_during_import("s3fs", size, s3)

import fsspec.asyn
with fsspec.asyn.get_lock():  # fsspec does not reset this lock in a child.
    forked(size, s3)

import tilestream.slides.slide
expected = 1600
fork_during_import("tilestream.slides.formats.tiff.reader", width, http)
assert width(http) == width(s3) == expected
"""


def test_a_child_does_not_inherit_the_locks_of_a_first_read(slide_file):
    pytest.importorskip("s3fs")
    with HttpServer(allows_head=True) as server:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
        environment |= {"AWS_ENDPOINT_URL": server.address, "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}
        environment |= {"AWS_CONFIG_FILE": os.devnull, "FSSPEC_S3": '{"anon": true}'}
        arguments = server.put("bucket/a.svs", slide_file), "s3://bucket/a.svs", str(slide_file.stat().st_size)
        ended = subprocess.run([sys.executable, "-c", FORKS, *arguments], env=environment, capture_output=True)
    assert (ended.returncode, ended.stderr.decode()) == (0, "")


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forks_while_other_threads_read(slide_file):
    import tilestream as ts

    def corner():
        return ts.open_slide(url).read(300, 300, 200, 200).numpy().tobytes()

    def keep_reading():
        while not stop.is_set():
            results.append(corner())

    with HttpServer(latency=0.002) as server:
        url, stop, results = server.put("a.svs", slide_file), threading.Event(), []
        expected, threads = corner(), [threading.Thread(target=keep_reading) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            for _ in range(3):
                if not (child := os.fork()):
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    try:
                        os._exit(corner() != expected)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert set(results) == {expected}


def test_a_guard_waits_for_other_threads_but_not_for_one_that_hangs(monkeypatch):
    guard, inside, released, left = forks.ForkGuard(), threading.Event(), threading.Event(), []

    @guard
    def work(wait):
        inside.set()
        wait()
        with guard:
            left.append(True)

    threading.Thread(target=work, args=[lambda: time.sleep(0.05)]).start()
    inside.wait()
    with guard:  # A thread that forks from inside does not wait for itself.
        guard.close()
    assert left == [True]
    inside.clear()
    (hanging := threading.Thread(target=work, args=[released.wait])).start()
    assert not inside.wait(0.05)
    guard.open()
    inside.wait()
    monkeypatch.setattr(forks, "_LONGEST_WAIT_S", 0.01)
    guard.close()
    assert left == [True]
    released.set()
    hanging.join()
