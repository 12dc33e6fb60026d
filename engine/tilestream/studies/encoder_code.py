"""Finds the Python files of an encoder that is given as FILE.py:FUNCTION or MODULE:FUNCTION."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_FUNCTION = re.compile(r"(?!timm:|hf_hub:)(.+\.py|[\w.]+):\w+")


def code_files(encoder: str) -> list[Path]:
    """Returns the encoder's file and the files beside it that it imports, directly or not. No code is run."""
    if not (match := _FUNCTION.fullmatch(encoder)) or encoder.startswith("tilestream."):
        return []
    if match[1].endswith(".py"):
        file = Path(match[1]).expanduser().absolute()
        root, waiting = file.parent, [file]
    else:
        roots = (Path(folder).absolute() for folder in sys.path)
        root = next((each for each in roots if any(_module_files(each, match[1].split(".")))), Path.cwd())
        waiting = list(_module_files(root, match[1].split(".")))[-1:]
    found = set[Path]()
    while waiting:
        if (file := waiting.pop()) not in found and file.is_file():
            found.add(file)
            # A module's root may be site-packages, where only its own package is the user's code.
            own = root if match[1].endswith(".py") else root / match[1].partition(".")[0]
            waiting += [each for each in _imported(file, root) if each.is_relative_to(own)]
    return sorted(found)


def _imported(file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # The step itself reports broken code.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(folder, [*filter(None, (node.module or "").split(".")), alias.name])


def _module_files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Yields the files that Python runs to import a dotted name from this folder."""
    for part in parts:
        yield from filter(Path.is_file, (folder / part / "__init__.py", folder / f"{part}.py"))
        folder /= part
