"""Runs a `pretrain` step in several processes, under torchrun."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..core.errors import InputError
from ..core.process import errors_as_exit_status, run_as_process
from .settings import STEP_JOBS

# torchrun gives its ranks 30 seconds to save.
_SECONDS_TO_STOP = 40
_KEYWORDS, _SOME_FAILED = "keywords.json", "some-slides-failed"


def pretrain_under_torchrun(keywords: dict[str, Any], ranks: int) -> bool:
    """Return whether some slides failed. torchrun tells only whether all ranks succeeded, so a file says that."""
    launcher = [sys.executable, "-c", f"from {__name__} import _torchrun; _torchrun()"]
    with TemporaryDirectory() as folder:
        Path(folder, _KEYWORDS).write_text(json.dumps(keywords))
        command = [*launcher, "--standalone", f"--nproc-per-node={ranks}", "-m", "--", __name__, folder]
        with subprocess.Popen(command, env=os.environ | {"PYTHONSAFEPATH": "1"}) as torchrun:
            try:
                if torchrun.wait():
                    raise InputError("the training did not finish; its ranks printed the cause above")
            except KeyboardInterrupt:
                # The terminal has signalled torchrun too, and a second signal would cut its wait short.
                with suppress(subprocess.TimeoutExpired):
                    torchrun.wait(_SECONDS_TO_STOP)
                raise
            finally:
                torchrun.terminate()
        return Path(folder, _SOME_FAILED).exists()


def _torchrun() -> None:
    """Run torchrun without its traceback, which would hide the message of a rank."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    try:
        main()
    except (ChildFailedError, SignalException):
        sys.exit(2)


def _rank() -> None:
    folder = Path(sys.argv[1])
    try:
        with errors_as_exit_status():
            if STEP_JOBS["pretrain"].run_and_print(json.loads((folder / _KEYWORDS).read_bytes())):
                (folder / _SOME_FAILED).touch()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


if __name__ == "__main__":
    run_as_process(_rank)
