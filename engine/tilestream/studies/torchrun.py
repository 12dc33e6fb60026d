"""Runs a command under torchrun, which itself tells only whether all its ranks ended with 0."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

# torchrun gives its ranks 30 to save.
_SECONDS_TO_STOP = 40
_SOME_FAILED = "TILESTREAM_SOME_FAILED"


def under_torchrun(arguments: list[str], ranks: int) -> int:
    """The exit status."""
    launcher = [sys.executable, "-c", f"from {__name__} import _as_torchrun; _as_torchrun()"]
    command = [*launcher, "--standalone", f"--nproc-per-node={ranks}", "-m", "--", __name__, *arguments]
    with TemporaryDirectory() as folder:
        mark = Path(folder, "some-failed")
        with subprocess.Popen(command, env=os.environ | {_SOME_FAILED: str(mark), "PYTHONSAFEPATH": "1"}) as torchrun:
            try:
                return 2 if torchrun.wait() else int(mark.exists())
            except KeyboardInterrupt:
                # The terminal has told torchrun too, and a second signal would cut its wait short.
                with suppress(subprocess.TimeoutExpired):
                    torchrun.wait(_SECONDS_TO_STOP)
                raise
            finally:
                torchrun.terminate()


def _as_torchrun() -> None:
    """Without its traceback, which would bury what a rank said."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    try:
        main()
    except (ChildFailedError, SignalException):
        sys.exit(2)


def _as_rank() -> None:
    from ..cli.main import run

    try:
        run()
    except SystemExit as ending:
        if ending.code != 1:
            raise
        Path(os.environ[_SOME_FAILED]).touch()


if __name__ == "__main__":
    _as_rank()
