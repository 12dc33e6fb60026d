import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

# The second rank is forked, because importing PyTorch takes most of the time. A stopped process closes no connection,
# like a node that has lost its network.
PROGRAM = """
import os, signal, time
from tilestream.core.devices import CPU
from tilestream.training import ranks as module

module._SILENT_SECONDS, module._SECONDS_TO_END, module._BEAT_SECONDS = 2, 0.1, 0.1
ranks = module.Ranks(0 if os.fork() else 1, 2, CPU)
with ranks.joined():
    if not ranks.is_first:
        time.sleep(2.5)
    print(ranks.gather(ranks.rank), flush=True)
    if not ranks.is_first:
        os.kill(os.getpid(), signal.SIGSTOP)
    ranks.gather(None)
"""


def test_a_rank_waits_for_a_busy_rank_and_ends_when_it_is_silent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with (log := tmp_path / "log").open("a") as file:
        command = [sys.executable, "-c", PROGRAM]
        first = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        assert first.wait(120) == 2
    finally:
        with suppress(ProcessLookupError):
            os.killpg(first.pid, signal.SIGKILL)
    assert log.read_text().count("[0, 1]") == 2 and "error: this rank lost contact with the others" in log.read_text()
