"""The web application. NiceGUI has one application and one event loop in a process, so all viewers share them."""

import asyncio
import threading
from functools import cache
from pathlib import Path

import nicegui
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from nicegui import ui

from .cohort_page import cohort_page
from .routes import router
from .slide_page import slide_page

_SECONDS_TO_READ_A_RUN, _SECONDS_TO_RECONNECT = 600, 15
# A closed page keeps its slide in memory for this long. A browser that reconnects later reloads the same view.
_SECONDS_TO_KEEP_A_SLIDE = 2


@cache
def start_app() -> tuple[FastAPI, asyncio.AbstractEventLoop]:
    """The loop runs in a thread, so that a notebook stays usable."""
    app = FastAPI(openapi_url=None)
    app.include_router(router)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    ui.page("/", response_timeout=_SECONDS_TO_READ_A_RUN)(cohort_page)
    ui.page("/slide", response_timeout=_SECONDS_TO_READ_A_RUN, reconnect_timeout=_SECONDS_TO_KEEP_A_SLIDE)(slide_page)
    ui.add_css(Path(__file__).with_name("viewer.css"), shared=True)
    ui.add_head_html(f"<script>{Path(__file__).with_name('viewer.js').read_text('utf-8')}</script>", shared=True)
    nicegui.app.colors(primary="#2b5d8a", positive="#2e7d4f", negative="#b3372f")
    ui.run_with(
        app,
        title="tilestream",
        favicon="🔬",
        language="en-US",
        binding_refresh_interval=None,
        reconnect_timeout=_SECONDS_TO_RECONNECT,
        gzip_middleware_factory=None,
        tailwind=False,
        show_welcome_message=False,
    )

    loop, started = asyncio.new_event_loop(), threading.Event()

    async def keep_running() -> None:
        async with nicegui.app.router.lifespan_context(nicegui.app):
            started.set()
            await asyncio.Future()

    threading.Thread(target=loop.run_forever, name="tilestream-viewer", daemon=True).start()
    running = asyncio.run_coroutine_threadsafe(keep_running(), loop)
    running.add_done_callback(lambda _: started.set())
    started.wait()
    if running.done():
        running.result()
    app.state.running = running  # The loop holds its tasks only weakly.
    return app, loop
