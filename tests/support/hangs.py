"""Slides whose reads really block in the kernel, as on a dead NFS server."""

import os
from contextlib import suppress
from pathlib import Path


class HungFiles:
    """Puts a named pipe in the place of a file. Opening it blocks until the pipe is released."""

    def __init__(self):
        self._pipes = []

    def hang(self, path):
        path = Path(path)
        pipe, link = (path.with_name(f".{path.stem}.{name}{len(self._pipes)}") for name in ("pipe", "link"))
        os.link(path, path.with_name(f".{path.stem}.kept"))
        os.mkfifo(pipe)
        os.link(pipe, link)
        link.replace(path)
        self._pipes.append(pipe)

    def restore(self, path):
        """New reads succeed, but those that hang go on hanging."""
        Path(path).with_name(f".{Path(path).stem}.kept").replace(path)

    def release(self):
        """Let the reads that hang return."""
        for pipe in self._pipes:
            with suppress(OSError):  # No read is waiting.
                os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
