"""The demo's encoder, which a test can stop in the middle of a job. Its files are in the job's working folder."""

import socket
import time
from itertools import count
from pathlib import Path

from tilestream.demo.encoder import small

_BATCHES_BEFORE_HOLD = 20


def holdable():
    """While the file `hold` exists, a worker embeds about two slides, creates `held-on-HOST`, and waits."""
    (model, preprocessing), batches = small(), count()

    def hold(*_):
        if next(batches) >= _BATCHES_BEFORE_HOLD and Path("hold").exists():
            Path(f"held-on-{socket.gethostname()}").touch()
            while Path("hold").exists():
                time.sleep(0.2)

    model.register_forward_pre_hook(hold)
    return model, preprocessing
