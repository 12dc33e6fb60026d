"""`make cluster-test` runs the files check_*.py of this folder. A plain `pytest` does not collect them."""

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import tilestream as ts
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section

pytest.register_assert_rewrite("tests.cluster.nodes", "tests.cluster.results")

from tests.cluster.nodes import Node  # noqa: E402
from tests.cluster.results import EMBED, PRETRAIN  # noqa: E402

_SOURCES = {
    "Debian's util-linux": ["unshare", "nsenter"],
    "Debian's iproute2": ["ip", "ss"],
    "Debian's slurm-wlm": ["munged", "sbatch", "slurmctld", "slurmd"],
    "Debian's debootstrap": ["debootstrap"],
    "conda-forge's apptainer": ["apptainer"],
    "conda-forge's seaweedfs": ["weed"],
}


def require(*programs):
    problems = [
        f"{program} is not on PATH; install {package}"
        for package, provided in _SOURCES.items()
        for program in provided
        if program in programs and not shutil.which(program)
    ]
    if os.geteuid():
        problems.append("the cluster tests make namespaces, so they must run as root")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


@contextmanager
def short_folder():
    """The path of a Unix socket has at most 107 bytes, which is too few for Ray's in pytest's own folders."""
    with tempfile.TemporaryDirectory(prefix="ts", dir="/tmp") as name:
        yield Path(name)


@contextmanager
def two_nodes(folder):
    require("unshare", "nsenter", "ip")
    with ExitStack() as stack:
        nodes = []
        for name in ("node1", "node2"):
            nodes.append(Node(name, folder))
            stack.callback(nodes[-1].kill)
        nodes[0].connect(nodes[1])
        yield nodes


@pytest.fixture
def folder():
    """The working folder of the nodes. pytest shows the logs in it if the test fails."""
    with short_folder() as path:
        yield path
        for log in sorted([*path.glob("logs/*.log"), *path.glob("*.out")]):
            if not log.name.endswith(("-squeue.log", "-sinfo.log")) and (text := log.read_text(errors="replace")):
                print(f"==> {log.name}\n{text[-3000:]}")


@pytest.fixture
def nodes(folder):
    with two_nodes(folder) as both:
        yield both


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    """A folder of twelve slides, with 56 tiles each."""
    path = tmp_path_factory.mktemp("slides")
    for seed, name in enumerate("abcdefghijkl"):
        write_slide(path / f"{name}.svs", generate_tissue(1100, 900, 1.0, seed, section(1100, 900, seed)), 1.0)
    return path


@pytest.fixture(scope="session")
def local_run(slides, tmp_path_factory):
    out = tmp_path_factory.mktemp("local") / "run"
    with two_nodes(out.parent) as (node, _):
        node.run("tilestream", "embed", slides, "--out", out, *EMBED)
    return ts.open_run(out)


@pytest.fixture(scope="session")
def local_training(slides, tmp_path_factory):
    """The folder of a job with two ranks on one machine, which was never stopped."""
    out = tmp_path_factory.mktemp("local") / "encoder"
    with two_nodes(out.parent) as (node, _):
        launcher = ["torchrun", "--standalone", "--nproc-per-node", 2]
        node.run(*launcher, "-m", "tilestream", "pretrain", slides, "--out", out, *PRETRAIN)
    return out
