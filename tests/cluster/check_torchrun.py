"""`pretrain` on two nodes with gloo, of which one is lost."""

import re
import time

import pytest

from tests.cluster.conftest import two_nodes
from tests.cluster.nodes import Node, wait_until
from tests.cluster.results import PRETRAIN, STEPS, assert_same_training, saved_step


def start(nodes, slides):
    launcher = ["torchrun", "--nnodes=2", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29500"]
    job = ["-m", "tilestream", "pretrain", slides, "--out", "encoder", *PRETRAIN, "--keep-every", 20]
    return [node.start(*launcher, *job) for node in nodes]


@pytest.mark.parametrize("lose", [Node.kill, Node.cut_link])
def test_pretraining_ends_with_the_cause_and_resumes_from_its_checkpoint(folder, slides, local_training, lose):
    out = folder / "encoder"
    with two_nodes(folder) as nodes:
        jobs = start(nodes, slides)
        wait_until(lambda: saved_step(out), "a checkpoint is saved", *jobs)
        lose(nodes[1])
        lost_at = time.monotonic()
        for job in jobs[:1] if lose is Node.kill else jobs:
            wait_until(lambda job=job: "error: " in job.output or job.poll(), "the rank ends")
            print(f"the rank ended after {time.monotonic() - lost_at:.0f} s")
            assert "error: this rank lost contact with the others" in job.output
            assert not re.search(r"\[rank\d\]: Traceback", job.output)
        assert re.search(r"exitcode +: 2", jobs[0].finish(status=1))
    stopped_at = saved_step(out)
    assert 0 < stopped_at < STEPS

    with two_nodes(folder) as nodes:
        output = "".join(job.finish() for job in start(nodes, slides))
    assert int(re.search(r"resuming after step (\d+)", output)[1]) >= stopped_at
    assert_same_training(out, local_training)
