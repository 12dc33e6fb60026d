"""The scripts of docker/ under SLURM and Apptainer, on two nodes whose GPUs exist only in SLURM's configuration."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.cluster.conftest import require
from tests.cluster.nodes import wait_until
from tests.cluster.results import (
    EMBED,
    PRETRAIN,
    STEPS,
    assert_same_run,
    assert_same_training,
    losses,
    processed,
    saved_step,
)

DOCKER = Path(__file__).parents[2] / "docker"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] CPUs=32 RealMemory=300000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def image(nodes, folder):
    """Build tilestream.def on an empty base, into which the jobs mount this machine's programs and packages."""
    require("apptainer")
    sections = (DOCKER / "tilestream.def").read_text().partition("%environment")
    setup = "cd $APPTAINER_ROOTFS; ln -s usr/bin usr/lib usr/lib64 .; mkdir -p usr opt/tilestream"
    (folder / "image.def").write_text(f"Bootstrap: scratch\n%setup\n{setup}\n{''.join(sections[1:])}")
    nodes[0].run("apptainer", "build", "--sandbox", "--notest", "image", "image.def")
    mounts = ["/usr", sys.base_prefix, sys.prefix, DOCKER.parent, f"{sys.prefix}:/opt/tilestream"]
    return {
        "TILESTREAM_IMAGE": str(folder / "image"),
        "APPTAINER_BIND": ",".join(map(str, mounts)),
        "APPTAINER_NO_PRIVS": "1",  # The tests run as root, and a user's job has no privileges.
    }


class Slurm:
    def __init__(self, nodes, folder):
        self._login, self._folder = nodes[0], folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = self._login.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged listens", munge)
        for node in nodes:
            node.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        daemons = [self._login.start("slurmctld", "-D"), *(node.start("slurmd", "-D") for node in nodes)]
        wait_until(lambda: self._login.run("sinfo", "-h", "-o", "%D %t") == "2 idle\n", "the nodes are up", *daemons)

    def submit(self, *arguments):
        return self._login.run("sbatch", "--parsable", *arguments).strip()

    def reach_time_limit(self, job):
        """Leave the job about two minutes, which is when the scripts ask for SIGTERM."""
        fields = self._login.run("scontrol", "-o", "show", "job", job)
        minutes = max(map(int, re.findall(r"RunTime=00:(\d+)", fields))) + 2
        self._login.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")

    def pause(self, job):
        """Keep a short job from finishing. SLURM continues it when it sends the signal for the time limit."""
        self._login.run("scancel", "--signal=STOP", job)

    def wait_until(self, condition, what, job):
        wait_until(lambda: condition() or self._has_ended(job), what)
        assert condition(), f"the job ended before {what}"

    def finish(self, job):
        """Return the state and exit status of each task, and their output."""
        wait_until(lambda: self._has_ended(job), "the job ends")
        endings = re.findall(r"JobState=(\w+).* ExitCode=(\d+)", self._login.run("scontrol", "-o", "show", "job", job))
        output = "".join(file.read_text() for file in self._folder.glob(f"slurm-{job}[._]*"))
        return [(state, int(status)) for state, status in endings], output

    def _has_ended(self, job):
        return not self._login.run("squeue", "-h", "-j", job)


@pytest.fixture
def slurm(nodes, folder, image):
    require("munged", "sbatch", "slurmctld", "slurmd")
    nodes[0].environment |= image
    return Slurm(nodes, folder)


def test_embedding_stops_before_its_time_limit_and_a_second_job_finishes_the_run(slurm, folder, slides, local_run):
    script, run = [DOCKER / "embed.sbatch", slides, "run", *EMBED], folder / "run"
    endings, output = slurm.finish(slurm.submit("--array=1-2", *script))
    assert endings == [("FAILED", 2)] * 2 and "use --array=0-N" in output and not run.exists()

    (folder / "hold").touch()
    job = slurm.submit("--array=0-1", *script)
    slurm.wait_until(lambda: len(list(folder.glob("held-on-*"))) == 2, "both tasks have embedded slides", job)
    slurm.reach_time_limit(job)
    endings, first = slurm.finish(job)
    assert [status for _, status in endings] == [143, 143]
    assert 0 < len(processed(first)) < len(local_run.slides)
    assert_same_run(run, local_run, processed(first))

    (folder / "hold").unlink()
    endings, second = slurm.finish(slurm.submit("--array=0-1", *script))
    assert endings == [("COMPLETED", 0)] * 2
    assert processed(first + second) == list(local_run.slides.slide_id)
    assert_same_run(run, local_run)
    assert not list(run.rglob(".unfinished*"))


def test_pretraining_saves_before_its_time_limit_and_a_second_job_continues(slurm, folder, slides, local_training):
    script, out = ["--gpus-per-node=1", DOCKER / "pretrain.sbatch", slides, "encoder", *PRETRAIN], folder / "encoder"
    endings, output = slurm.finish(slurm.submit(*script))
    assert endings == [("FAILED", 2)] and "each GPU needs one task" in output

    script.insert(0, "--ntasks-per-node=1")
    job = slurm.submit(*script)
    slurm.wait_until(lambda: losses(out), "the training starts", job)
    slurm.pause(job)
    slurm.reach_time_limit(job)
    endings, output = slurm.finish(job)
    assert [status for _, status in endings] == [143] and "Traceback" not in output
    stopped_at = saved_step(out)
    assert 0 < stopped_at < STEPS and len(losses(out)) == stopped_at and "lost contact" not in output

    endings, output = slurm.finish(slurm.submit(*script))
    assert endings == [("COMPLETED", 0)] and f"resuming after step {stopped_at}" in output
    assert_same_training(out, local_training)
