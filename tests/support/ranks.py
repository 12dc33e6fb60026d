"""Runs a command on two ranks under torchrun's agent. They are forked, because the imports take most of their time."""

import multiprocessing
import os
import sys
import tempfile
from types import SimpleNamespace

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tilestream.cli.main import run

_PRELOADED = ["tilestream.cli.main", "tilestream.pretraining.job", "timm", "nvidia.dali", "torch.utils.tensorboard"]


def on_two_ranks(*arguments, prepare=""):
    """Return whether both ranks ended with status 0, and their messages. Each first executes the code `prepare`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_PRELOADED, __name__])
    with tempfile.NamedTemporaryFile("r") as log:
        agent = context.Process(target=_agent, args=(log.name, dict(os.environ), prepare, list(map(str, arguments))))
        agent.start()
        agent.join(300)
        agent.terminate()
        return SimpleNamespace(succeeded=agent.exitcode == 0, err=log.read())


def _agent(log, environment, prepare, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    address = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, nproc_per_node=2, run_id="test", max_restarts=0, start_method="fork", **address)
    try:
        elastic_launch(config, _rank)(prepare, arguments)
    except ChildFailedError:
        sys.exit(1)


def _rank(prepare, arguments):
    sys.argv = ["tilestream", *arguments]
    exec(prepare, {})
    try:
        run()
    except SystemExit as ending:
        if ending.code:
            raise
