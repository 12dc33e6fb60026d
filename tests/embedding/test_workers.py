"""Jobs of several workers, encoders and shards, and the faults of a long night."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import write_tiff
from tilestream.core import locks, threads
from tilestream.core.gpu_support import GpuSurvey
from tilestream.embedding import tracker
from tilestream.embedding.settings import WorkerSettings
from tilestream.embedding.workers import handles, supervisor
from tilestream.embedding.workers.messages import WorkerConfig
from tilestream.embedding.workers.worker import workers_on_this_machine
from tilestream.runs import writer
from tilestream.storage import native_read

# Tiles that are all green bring the process down, as a decoder's fault would. Blue ones never return.
MODELS = """
import os, signal, time, torch

class Means(torch.nn.Module):
    def forward(self, x):
        means = x.float().mean((2, 3))
        if (means[:, 1] > means[:, 0] + 0.9).any():
            os.kill(os.getpid(), signal.SIGSEGV)
        if (means[:, 2] > means[:, 0] + 0.9).any():
            time.sleep(1000)
        if os.path.exists(flag := __file__ + ".log"):
            print(os.getpid(), file=open(flag, "a"))
            time.sleep(0.02)
        return means

class Peaks(torch.nn.Module):
    def forward(self, x):
        return x.float().amax((2, 3))

class Paired(Means):
    # Embeds no tile until two processes have one. The probe is a batch of two images.
    def forward(self, x):
        if len(x) != 2 and x.any():
            os.makedirs(f"{__file__}.workers/{os.getpid()}", exist_ok=True)
            while len(os.listdir(f"{__file__}.workers")) < 2:
                time.sleep(0.01)
        return super().forward(x)

def means(): return Means()
def paired(): return Paired()
def peaks(): return Peaks()
"""
FLAGS = ["--size", 64, "--mpp", 2, "--max-background", 1]


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


@pytest.fixture
def embed(tmp_path, models):
    def run(slides, *flags, out="run", encoders=("means",)):
        named = [each for name in encoders for each in ("--encoder", f"{models}:{name}")]
        return tilestream("embed", *slides, "--out", tmp_path / out, *named, *FLAGS, *flags)

    return run


@pytest.fixture
def expected(embed, six_slides, tmp_path):
    assert embed(six_slides, out="expected").status == 0
    return ts.open_run(tmp_path / "expected")


def assert_same(path, expected, slides="abcdef"):
    run = ts.open_run(path)
    assert list(run.slides.query("status == 'done'").slide_id) == list(slides)
    assert len((path / "slides.csv").read_text().splitlines()) == 1 + len(run.slides)
    for slide in slides:
        np.testing.assert_array_equal(run.coords(slide), expected.coords(slide))
        np.testing.assert_array_equal(run.features(slide), expected.features(slide))
    assert not list(path.rglob(".unfinished*"))


def test_a_crash_and_a_hang_each_cost_one_slide_after_a_retry(embed, expected, six_slides, tmp_path):
    bad = [
        write_tiff(tmp_path / f"{name}.tif", np.full((256, 256, 3), colour, np.uint8), 1.0)
        for name, colour in (("crashes", (0, 255, 0)), ("hangs", (0, 0, 255)))
    ]
    result = embed([*six_slides[:2], bad[0], *six_slides[2:], bad[1]], "--workers", 1, "--timeout", 6)
    assert result.status == 1
    assert_same(tmp_path / "run", expected)
    reasons = ts.open_run(tmp_path / "run").slides.set_index("slide_id").reason
    assert (
        "twice" in reasons["crashes"] and "SIGSEGV" in reasons["crashes"] and "no progress for 6 s" in reasons["hangs"]
    )


def test_a_file_that_never_opens_fails_alone(embed, expected, six_slides, tmp_path):
    os.mkfifo(stalled := tmp_path / "stalled.svs")
    result = embed([stalled, *six_slides], "--timeout", 3)
    os.close(os.open(stalled, os.O_WRONLY))
    assert result.status == 1 and "hung for 3 s" in ts.open_run(tmp_path / "run").record("stalled")["reason"]
    assert_same(tmp_path / "run", expected)


def test_an_error_on_every_slide_ends_the_job_by_name(embed, six_slides, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access")

    monkeypatch.setattr("tilestream.stream.chunks.render", broken)
    result = embed([shutil.copy(six_slides[0], tmp_path / f"{number}.svs") for number in range(20)])
    assert result.status == 2 and "keep crashing (RuntimeError: CUDA error" in result.err


def test_a_disk_too_small_for_the_rest_is_foreseen(embed, six_slides, monkeypatch):
    monkeypatch.setattr(tracker, "_SLIDES_FOR_AN_ESTIMATE", 2)
    monkeypatch.setattr(tracker, "bytes_per_tile", lambda width: width * 10**9)
    monkeypatch.setattr(tracker.shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    # Four slides are left, of 8 x 7 tiles with three features.
    assert embed(six_slides).err.count("the other slides need about 672.0 GB, and 1.0 GB are free") == 1


def test_a_slide_that_had_no_fingerprint_is_redone(embed, expected, six_slides):
    expected.record_path("a").write_text(json.dumps(expected.record("a") | {"source": None}))
    result = embed(six_slides, out="expected")
    assert result.status == 0 and "5 already in the run" in result.out


def test_a_late_failure_leaves_another_jobs_result(embed, expected):
    run = writer.RunWriter(expected.path, expected.info["settings"], expected.info["encoder"])
    run.store(expected.record("a") | {"status": "failed", "tiles": 0})
    run.store(
        expected.record("b") | {"status": "failed", "tiles": 0, "selection": "other annotations", "reason": "torn"}
    )
    assert list(expected.slides.status[:2]) == ["done", "done"]
    assert "the last attempt failed: torn" in expected.slides.notes[1]


def test_two_workers_share_the_slides(embed, expected, six_slides, tmp_path, models):
    result = embed(six_slides, "--workers", 2, "--timeout", 60, encoders=["paired"])
    assert (result.status, len(list(Path(f"{models}.workers").iterdir()))) == (0, 2) and "crashed" not in result.err
    assert_same(tmp_path / "run", expected)


@pytest.mark.parametrize(
    ("device", "each", "expected"), [("auto", 1, "013"), ("cuda", 2, "013013"), ("cuda:1", 2, "11")]
)
def test_every_gpu_gets_a_worker_and_its_share_of_the_cores(monkeypatch, device, each, expected):
    monkeypatch.setattr("tilestream.core.devices.survey_gpus", lambda: GpuSurvey([0, 1, 3], {2: "too old"}))
    workers = supervisor.WorkerPool(WorkerConfig([], None, device, None), WorkerSettings(workers=each))
    assert [start.args[0].device for start in workers.members(gpus=[0, 1, 3])] == [f"cuda:{n}" for n in expected]
    assert workers_on_this_machine(workers.first().args[0]) == len(expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_worker_on_the_gpu_agrees_with_the_cpu(embed, expected, six_slides, tmp_path):
    assert embed(six_slides, "--workers", 1, "--device", "cuda", "--precision", "float32").status == 0
    np.testing.assert_allclose(ts.open_run(tmp_path / "run").features("c"), expected.features("c"), atol=0.01)


def test_several_encoders_read_once_and_each_gets_the_run_it_would_alone(
    embed, expected, six_slides, tmp_path, monkeypatch
):
    fetched, read_runs = [], native_read.read_runs
    monkeypatch.setattr(native_read, "read_runs", lambda *each: fetched.append(read_runs(*each)) or fetched[-1])
    assert embed(six_slides, out="peaks", encoders=["peaks"]).status == 0
    alone = sum(fetched)
    assert embed(six_slides[:2], out="run/models.py-peaks", encoders=["peaks"]).status == 0
    fetched.clear()
    result = embed(six_slides, encoders=["means", "peaks"])
    assert (result.status, sum(fetched)) == (0, alone) and "2 already in the run" in result.out
    assert_same(tmp_path / "run/models.py-means", expected)
    assert_same(tmp_path / "run/models.py-peaks", ts.open_run(tmp_path / "peaks"))
    assert "would share" in embed(six_slides, encoders=["means", "means"]).err
    assert "one encoder's run" in embed(six_slides, out="peaks", encoders=["means", "peaks"]).err


def test_encoders_that_take_other_pixels_have_streams_of_their_own(
    six_slides, tmp_path, models, tiny_weights, expected
):
    torch.save({}, no_weights := tmp_path / "none.pt")
    both = [
        "--encoder",
        f"{models}:means",
        "--weights",
        no_weights,
        "--encoder",
        "test_resnet",
        "--weights",
        tiny_weights,
    ]
    assert tilestream("embed", *six_slides, "--out", tmp_path / "run", *FLAGS, *both).status == 0
    assert tilestream("embed", *six_slides, "--out", tmp_path / "alone", *FLAGS, *both[4:]).status == 0
    assert_same(tmp_path / "run/models.py-means", expected)
    assert_same(tmp_path / "run/test_resnet", ts.open_run(tmp_path / "alone"))
    assert "give one for each" in tilestream("embed", *six_slides, "--out", tmp_path, *both[:6]).err


def test_shards_share_a_run_where_flock_is_refused(embed, expected, six_slides, tmp_path, monkeypatch, models):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse)
    options, runs = {"size": 64, "mpp": 2, "max_background": 1, "workers": 0, "quiet": True}, []
    ts.embed(six_slides, tmp_path / "first", f"{models}:means", shard="1/3", **options)
    shards = [
        threading.Thread(
            target=lambda shard: runs.append(
                ts.embed(six_slides, tmp_path / "run", f"{models}:means", shard=shard, **options)
            ),
            args=[f"{n}/3"],
        )
        for n in range(3)
    ]
    for each in (threading.Thread.start, threading.Thread.join):
        list(map(each, shards))
    assert len(runs) == 3 and 0 < len(ts.open_run(tmp_path / "first").slides) < 6
    assert_same(tmp_path / "run", expected)
    assert "I from 0 to N - 1" in embed(six_slides, "--shard", "3/3").err


@pytest.mark.parametrize("holder", ["another machine", "a power cut"])
def test_a_lock_that_was_left_behind_expires(tmp_path, monkeypatch, holder):
    for name, seconds in {"LEASE_SECONDS": 0.2, "_RENEWAL_SECONDS": 0.05, "_EMPTY_SECONDS": 0}.items():
        monkeypatch.setattr(locks, name, seconds)
    with locks.locked(path := tmp_path / "lock"):
        elsewhere = path.read_text().replace("host=", "host=another-")
    path.write_text(elsewhere if holder == "another machine" else "")
    with locks.locked(path, if_held="it is held"):
        assert f"pid={os.getpid()}" in path.read_text() and "another-" not in path.read_text()
    assert not path.exists()


def test_a_lock_excludes_others_and_can_refuse_to_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.02)
    (counter := tmp_path / "counter").write_text("0")

    def increment(if_held=""):
        with locks.locked(tmp_path / "lock", if_held):
            value = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as others:
        list(others.map(increment, [""] * 40))
        with locks.locked(tmp_path / "lock"), pytest.raises(ts.InputError, match="it is held"):
            others.submit(increment, "it is held").result()
    assert counter.read_text() == "40"


@pytest.mark.parametrize("failing_write", [0, 1, 2, 5, 11])
def test_a_disk_that_fills_at_any_write_leaves_a_run_that_resumes(
    embed, expected, six_slides, tmp_path, monkeypatch, failing_write
):
    writes, write_synced = iter(range(999)), writer.write_synced

    def fill_up(path, data):
        if next(writes) >= failing_write:
            write_synced(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_synced(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_synced", fill_up)
        result = embed(six_slides)
    assert result.status == 2 and "No space left" in result.err
    assert embed(six_slides).status == 0
    assert_same(tmp_path / "run", expected)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_worker_and_a_run_that_resumes(
    embed, expected, six_slides, tmp_path, models, number, status
):
    (log := Path(f"{models}.log")).touch()
    arguments = ["embed", *six_slides, "--out", tmp_path / "run", "--encoder", f"{models}:means", *FLAGS]
    job = psutil.Popen([sys.executable, "-m", "tilestream", *map(str, arguments)], stderr=subprocess.DEVNULL)
    while job.poll() is None and not list(tmp_path.glob("run/slides/*.json")):
        time.sleep(0.01)
    workers = job.children()
    job.send_signal(number)
    assert (job.wait(30), len(workers)) == (status, 1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=5)[1])
    assert 0 < len(ts.open_run(tmp_path / "run").slides) < 6
    assert number == signal.SIGKILL or not list(tmp_path.rglob(".unfinished*"))
    log.unlink()
    assert embed(six_slides).status == 0
    assert_same(tmp_path / "run", expected)


@pytest.fixture
def ray_address(monkeypatch, tmp_path):
    # Without this file, Ray asks the clouds' metadata servers which one it runs on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on the loopback address
    cluster = pytest.importorskip("ray.cluster_utils").Cluster(
        True, head_node_args={"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
    )
    yield cluster.address
    cluster.shutdown()


def test_a_ray_without_the_private_module_that_names_a_job_still_connects(monkeypatch):
    node, addresses = {"NodeID": "a", "Alive": True, "Resources": {"CPU": 2}}, []
    ray = SimpleNamespace(
        is_initialized=bool, init=lambda address, **_: addresses.append(address), nodes=lambda: [node]
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray._private.utils", None)
    assert handles.RayCluster("head:6379", "cpu", 1).slots == [handles.NodeResources("a", 2, 0)]
    assert addresses == ["head:6379"]


def test_on_ray_a_killed_worker_loses_nothing(embed, expected, six_slides, tmp_path, models, ray_address, monkeypatch):
    (log := Path(f"{models}.log")).touch()
    from ray._private.state import jobs

    receive, killed, commands = handles.RayHandle.receive, [], []

    def kill_once(self):
        if not killed and len(pids := log.read_text().split()) > 25:
            os.kill(int(pids[-1]), signal.SIGKILL), killed.append(pids[-1])
            commands.extend(job["Entrypoint"] for job in jobs())
        return receive(self)

    monkeypatch.setattr(handles.RayHandle, "receive", kill_once)
    result = embed(six_slides, "--ray", ray_address, "--workers", 2)
    assert result.status == 0 and killed and "a worker crashed" in result.err
    assert commands == ["tilestream"], "a command line may hold signed URLs"
    assert_same(tmp_path / "run", expected)


def test_a_module_embeds_from_python(six_slides, tmp_path):
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    run = ts.embed(
        six_slides[0], tmp_path, module, size=64, mpp=2, mean=(0, 0, 0), std=(1, 1, 1), quiet=True, device="cpu"
    )
    (batch,) = ts.TileStream(six_slides[0], 64, 2, device="cpu")
    np.testing.assert_allclose(run.features("a"), (batch.images / 255).mean((1, 2)), atol=1e-3)
    with pytest.raises(ts.InputError, match="no option 'sise'"):
        ts.embed(six_slides[0], tmp_path, sise=3)


def test_the_supervisor_does_without_pytorch():
    modules = "tilestream.embedding.job, tilestream.embedding.presets"
    code = f"import sys, {modules}; " + "print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_a_containers_cpu_limit_is_respected(tmp_path, monkeypatch, groups, files, cores):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads._quota(tmp_path, tmp_path / "groups") == cores
    monkeypatch.delenv(threads.CORES_VARIABLE, raising=False)
    monkeypatch.setattr(threads, "_quota", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert threads.core_count() == min(64, np.ceil(cores))
