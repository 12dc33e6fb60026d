"""Slides whose reads really block in the kernel, as on a dead NFS server."""

import os
from contextlib import suppress
from pathlib import Path


def _beside(path, suffix):
    return Path(path).with_name(f".{Path(path).stem}.{suffix}")


class HungFiles:
    """Puts named pipes in the place of files. Opening one blocks until the `with` block ends."""

    def __init__(self):
        self._paths = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for path in self._paths:
            with suppress(FileNotFoundError):
                self.restore(path)
            with suppress(OSError):  # No read is waiting.
                os.close(os.open(_beside(path, "pipe"), os.O_WRONLY | os.O_NONBLOCK))

    def hang(self, *paths):
        for path in paths:
            os.link(path, _beside(path, "kept"))
            os.mkfifo(_beside(path, "pipe"))
            os.link(_beside(path, "pipe"), _beside(path, "link"))
            _beside(path, "link").replace(path)
            self._paths.append(path)

    def restore(self, *paths):
        """New reads succeed, but those that hang go on hanging."""
        for path in paths:
            _beside(path, "kept").replace(path)
