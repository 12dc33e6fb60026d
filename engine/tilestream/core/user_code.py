"""Loads a user's function that is named as FILE.py:FUNCTION or MODULE:FUNCTION, and identifies its code."""

import ast
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, one_line

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def is_reference(text: object) -> bool:
    """Whether the text has the form FILE.py:FUNCTION or MODULE:FUNCTION."""
    return isinstance(text, str) and bool(_REFERENCE.fullmatch(text))


def load_function(reference: str) -> Callable[..., Any]:
    """Import the function that `reference` names. A file is run again on every call, so that edits take effect."""
    where, _, name = reference.rpartition(":")
    try:
        function = getattr(_import(where), name)
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"cannot load {reference} ({cause}); check the name and the code") from error
    if not callable(function):
        raise InputError(f"{reference} is {type(function).__name__}, not a function; check the name")
    return function


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        return import_module(where)
    file = Path(where).expanduser().resolve()
    spec = spec_from_file_location(f"_tilestream_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(file.parent) not in sys.path:  # The file may import the files beside it.
        sys.path.append(str(file.parent))
    # Python's bytecode cache would miss an edit of the same length within one second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def code_identity(function: str | Callable[..., Any]) -> str:
    """Return a function's name and a digest of its code, as in `model.py:segment@1f3a9c0b72de`. No code is run."""
    if isinstance(function, str):
        name, sources = Path(function).name, [file.read_bytes() for file in code_files(function)]
        where = function.rpartition(":")[0]
        if where.endswith(".py") and not sources:
            raise InputError(f"cannot load {function}, because there is no file {where}; check the name")
    else:
        sources = []
        while isinstance(function, partial):
            # Memory addresses are left out, because they differ between processes.
            sources.append(re.sub(r" at 0x\w+", "", repr((function.args, sorted(function.keywords.items())))).encode())
            function = function.func
        defined = function if inspect.isroutine(function) else type(function)
        name = defined.__qualname__
        with suppress(OSError, TypeError):  # It was typed at a prompt, or is not written in Python.
            sources.append(inspect.getsource(defined).encode())
        if not sources:
            return name
    return f"{name}@{hashlib.sha256(b''.join(sources)).hexdigest()[:12]}"


def code_files(reference: str) -> list[Path]:
    """Return the function's file and the files beside it that it imports, directly or not. No code is run."""
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        file = Path(where).expanduser().absolute()
        root, own, waiting = file.parent, file.parent, [file]
    else:
        parts = where.split(".")
        roots = (Path(folder).absolute() for folder in sys.path)
        root = next((each for each in roots if any(_module_files(each, parts))), Path.cwd())
        # A module's root may be site-packages, where only its own package is the user's code.
        own, waiting = root / parts[0], list(_module_files(root, parts))[-1:]
    found = set[Path]()
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file():
            found.add(file)
            waiting += [each for each in _imported_files(file, root) if each.is_relative_to(own)]
    return sorted(found)


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # `load_function` reports broken code.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            package = node.module.split(".") if node.module else []
            for alias in node.names:
                yield from _module_files(folder, [*package, alias.name])


def _module_files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the files that Python runs to import a dotted name from this folder."""
    for part in parts:
        yield from filter(Path.is_file, (folder / part / "__init__.py", folder / f"{part}.py"))
        folder /= part
