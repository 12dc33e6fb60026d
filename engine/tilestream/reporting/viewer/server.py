"""Serves one run on a port of the loopback interface."""

import asyncio
import socket
import threading
import webbrowser
from contextlib import suppress
from typing import Self

import uvicorn

from ...core.errors import InputError, one_line
from .access import TokenGuard
from .app import start_app
from .settings import ViewConfig
from .viewed_run import SCOPE_KEY, ViewedRun

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_FINISH = 5


class Viewer:
    """A viewer that runs in the background until `close` is called, its `with` block ends, or Python exits."""

    failure = ""

    def __init__(self, config: ViewConfig) -> None:
        try:
            listener = socket.create_server((_LOOPBACK, config.port or 0))
        except OSError as error:
            raise InputError(
                f"cannot listen on port {config.port} ({one_line(error).partition(' (')[0]}); give another --port"
            ) from error
        try:
            viewed = ViewedRun(config)
            app, loop = start_app()
        except BaseException:
            listener.close()
            raise
        guard, self._notes = TokenGuard(app, {SCOPE_KEY: viewed}), viewed.snapshot.notes
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{_LOOPBACK}:{self.port}/?token={guard.token}"
        """The address to open. Whoever has it can see the slides and change the decisions."""
        options = uvicorn.Config(
            guard,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        self._server = uvicorn.Server(options)
        self._serving = asyncio.run_coroutine_threadsafe(self._server.serve([listener]), loop)
        if not config.no_browser:
            address = self.url.replace(guard.token, guard.single_use_token())
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    def summary(self) -> str:
        lines = [
            *(f"note: {note}" for note in self._notes),
            f"The viewer is at {self.url}",
            "On another computer, first forward the port, and then open the same address there:",
            f"  ssh -N -L {self.port}:{_LOOPBACK}:{self.port} {socket.gethostname()}",
            "Press Ctrl-C to stop.",
        ]
        return "\n".join(lines)

    def wait(self) -> None:
        """Serve until Ctrl-C is pressed, and then close the viewer."""
        with self, suppress(KeyboardInterrupt):
            self._serving.result()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._serving.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}>"
