"""Caches compiled code on disk, also where the installation and the home folder are both read-only."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` for a function that releases the GIL and is cached on disk."""
    decorate = numba.njit(nogil=True, cache=True, **options)
    return lambda function: with_writable_cache(lambda: decorate(function))


def with_writable_cache(define: Callable[[], Any]) -> Any:
    """Call something that defines cached Numba functions, with a temporary cache if no other can be written."""
    try:
        return define()
    except RuntimeError:  # Numba found no folder that it can write.
        # Through the environment, so that worker processes compile nothing a second time.
        os.environ["NUMBA_CACHE_DIR"] = _temporary_folder()
        numba.config.reload_config()
        return define()


def ensure_cupy_cache() -> None:
    """CuPy fails to compile a kernel if it cannot write its cache."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = _temporary_folder()


@cache
def _temporary_folder() -> str:
    """It is private to this user, because both libraries run the code that they find in it."""
    folder, owner = tempfile.mkdtemp(prefix="tilestream-compiled-"), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder
