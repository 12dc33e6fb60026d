"""The jobs `report` and `view`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..core.errors import InputError
from ..core.extras import install_command
from ..core.jobs import job
from .settings import ReportConfig
from .viewer.settings import ViewConfig

if TYPE_CHECKING:
    from .report import Report
    from .viewer.server import Viewer


@job(ReportConfig)
def report(config: ReportConfig) -> Report:
    """Put a run's slides and results into one HTML page."""
    from .report import write_report

    return write_report(config)


@job(ViewConfig)
def view(config: ViewConfig) -> Viewer:
    """Look at a run's slides and overlays in a browser, and accept or reject each slide.

    In Python it returns at once, and the viewer runs in the background. Open its `url`. Its `close()` stops it, and
    its `wait()` keeps a script running until Ctrl-C is pressed.
    """
    if not find_spec("nicegui"):
        raise InputError(f"the viewer needs NiceGUI; run {install_command('view')}")
    from .viewer.server import Viewer

    return Viewer(config)
