"""`report`: gathers a run's results into one page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ..errors import InputError, one_line
from ..runs.pixels import RunPixels
from ..runs.results import Result, result_folders, tell, usual_place
from ..runs.run import Run
from ..safe_files import replace_file
from . import slides as slides_section
from .blocks import Block, Caution, Folded, Section
from .page import MARK, render_page, with_pictures_read
from .settings import ReportSettings

# In the page's order. Each has a module here whose `section` shows a result of that command.
_KINDS = ("filter", "cluster", "search", "survival", "classify", "heatmap", "morphometry", "translate", "expression")
_HEAD_BYTES = 1024


def write_report(
    path: Path, out: Path | None, slides: Sequence[str] | None, settings: ReportSettings
) -> tuple[Path, list[str]]:
    """The page, and why any result is missing from it."""
    run, out = Run(path), out or usual_place(path, "report")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {out.name!r}")
    if out.exists():
        with out.open("rb") as file:
            if MARK not in file.read(_HEAD_BYTES):
                raise InputError(f"{out} exists and is not a report; choose another --out")
    folders = list(result_folders(path))
    for other in settings.include or ():
        if not (found := list(result_folders(other))):
            raise InputError(f"{other} holds no result; give --include an analysis's --out folder")
        folders += found
    sections, faults = _sections(list(dict.fromkeys(folder.resolve() for folder in folders)))
    sections.insert(0, slides_section.section(RunPixels(run, slides), settings.masks))
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, render_page(settings.title or path.resolve().name, settings.note, sections))
    return out, faults


def _sections(folders: list[Path]) -> tuple[list[Section], list[str]]:
    """A damaged result costs only its own section."""
    found, faults = [], []
    for folder in folders:
        try:
            result = Result(folder)
            if missing := [name for name in result.facts["files"] if not (folder / name).exists()]:
                raise InputError(f"{missing[0]} is gone; run `tilestream {result.kind}` again")
            found.append((_KINDS.index(result.kind), folder, with_pictures_read(_section(result))))
        except (KeyError, OSError, ValueError) as error:
            faults.append(f"{folder} is left out: {one_line(error)}")
    titles = Counter(section.title for *_, section in found)
    sections = [
        replace(section, title=f"{section.title} ({_short_name(folder, folders)})")
        if titles[section.title] > 1
        else section
        for _, folder, section in sorted(found, key=lambda each: each[:2])
    ]
    return sections + [Section("Left out", [Caution(fault) for fault in faults])] * bool(faults), faults


def _section(result: Result) -> Section:
    section: Section = import_module(f".{result.kind}", __package__).section(result)
    if fault := result.outdated():
        tell(f"{result.path} is out of date: {fault}")
        blocks: list[Block] = [
            Caution(f"This section is out of date: {fault}."),
            Folded("The outdated result", section.blocks),
        ]
        return replace(section, title=f"Out of date: {section.title}", blocks=blocks)
    cautions = result.cautions()
    for caution in cautions:
        tell(f"{result.path}: {caution}")
    return replace(section, blocks=[*map(Caution, cautions), *section.blocks])


def _short_name(folder: Path, among: list[Path]) -> str:
    """The fewest last parts of its path that no other folder ends in."""
    endings = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
    return "/".join(next(end for end in endings if sum(each.parts[-len(end) :] == end for each in among) == 1))
