"""`embed --ray` on two nodes, of which one is lost."""

import secrets
from pathlib import Path

import pytest

from tests.cluster.nodes import Node, wait_until
from tests.cluster.results import EMBED, assert_same_run, processed


def start_ray(head, other):
    """Return the address of a new cluster."""
    address, token = f"{head.address}:6379", secrets.token_hex()
    for node in (head, other):
        node.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "NODE_IP_ADDRESS": node.address}
        node.environment["PYTHONPATH"] = f"{Path(__file__).with_name('ray_site')}:{node.environment['PYTHONPATH']}"
    start = ["ray", "start", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000", "--disable-usage-stats"]
    head.run(*start, f"--node-ip-address={head.address}", "--head", "--port=6379", "--include-dashboard=false")
    other.run(*start, f"--node-ip-address={other.address}", f"--address={address}")
    assert head.count_unroutable() == other.count_unroutable() == 0
    return address


def has_worker(node):
    # A process may end between the listing and the reading.
    return "ray::_Actor" in node.run("sh", "-c", "cat /proc/[0-9]*/comm || true")


@pytest.mark.parametrize("lose", [Node.kill, Node.cut_link])
def test_embedding_finishes_on_the_node_that_survives(nodes, folder, slides, local_run, lose):
    head, other = nodes
    address = start_ray(head, other)

    (folder / "hold").touch()
    job = head.start("tilestream", "embed", slides, "--out", "run", *EMBED, "--ray", address)
    wait_until(lambda: len(list(folder.glob("held-on-*"))) == 2, "both nodes have embedded slides", job)
    assert other.count_unroutable() == 0
    lose(other)
    (folder / "hold").unlink()

    output = job.finish()
    assert output.count("a worker crashed") == 1 and "Traceback" not in output
    assert processed(output) == list(local_run.slides.slide_id)
    assert_same_run(folder / "run", local_run)
    assert head.count_unroutable() == 0


def test_a_job_that_loses_the_head_ends_and_resumes_without_ray(nodes, folder, slides, local_run):
    head, other = nodes
    command = ["tilestream", "embed", slides, "--out", "run", *EMBED]
    on_ray = [*command, "--ray", start_ray(head, other)]
    assert "error: cannot reach Ray" in other.run(*on_ray, status=2, RAY_AUTH_TOKEN="mistyped")

    (folder / "hold").touch()
    job = other.start(*on_ray)
    wait_until(lambda: len(list(folder.glob("held-on-*"))) == 2, "both nodes have embedded slides", job)
    assert has_worker(other)
    head.kill()
    first = job.finish(status=1)  # Ray itself ends the process.
    assert "Failed to connect to GCS" in first and "Traceback" not in first
    # The worker outlives the job by a moment. If it were released now, it would store slides that no job reports.
    wait_until(lambda: not has_worker(other), "the remaining worker has ended")
    (folder / "hold").unlink()

    assert processed(first + other.run(*command)) == list(local_run.slides.slide_id)
    assert_same_run(folder / "run", local_run)
    assert other.count_unroutable() == 0
