"""`report`: gathers a run's results into one page."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from ..analyses.common.blocks import Block, Caution, Collapsed, Section
from ..analyses.registry import ANALYSES
from ..analyses.results import result_class
from ..core.atomic_writes import replace_file
from ..core.errors import InputError, one_line
from ..core.settings import as_list
from ..runs.pixels import RunPixels
from ..runs.results.reader import Result, default_output, print_note, result_folders
from ..runs.run import Run
from . import slides as slides_section
from .page import MARK, render_page, with_pictures_read
from .settings import ReportConfig

_HEAD_BYTES = 1024


@dataclass(frozen=True)
class Report:
    path: Path
    left_out: list[str]
    """Why each result that is not in the page is missing."""

    def summary(self) -> str:
        return "\n".join([*self.left_out, f"open {self.path}"])

    @property
    def failure(self) -> str:
        return "; ".join(self.left_out)


def write_report(settings: ReportConfig) -> Report:
    path, slides = Path(settings.run), settings.slides
    run, out = Run(path), Path(settings.out or default_output(path, "report"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {out.name!r}")
    if out.exists():
        with out.open("rb") as file:
            if MARK not in file.read(_HEAD_BYTES):
                raise InputError(f"{out} exists and is not a report; choose another --out")
    folders = list(result_folders(path))
    for other in as_list(settings.include):
        if not (found := list(result_folders(other))):
            raise InputError(f"{other} holds no result; give --include an analysis's --out folder")
        folders += found
    sections, faults = _sections(list(dict.fromkeys(folder.resolve() for folder in folders)))
    sections.insert(0, slides_section.section(RunPixels(run, slides), settings.masks))
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, render_page(settings.title or path.resolve().name, settings.note, sections))
    return Report(out, faults)


def _sections(folders: list[Path]) -> tuple[list[Section], list[str]]:
    """A damaged result costs only its own section."""
    found, faults = [], []
    for folder in folders:
        try:
            result = Result(folder)
            if missing := [name for name in result.facts["files"] if not (folder / name).exists()]:
                raise InputError(f"{missing[0]} is gone; run `tilestream {result.kind}` again")
            found.append((list(ANALYSES).index(result.kind), folder, with_pictures_read(_section(result))))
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
    section = result_class(result.kind)(result.path).section()
    if fault := result.outdated():
        print_note(f"{result.path} is out of date: {fault}")
        blocks: list[Block] = [
            Caution(f"This section is out of date: {fault}."),
            Collapsed("The outdated result", section.blocks),
        ]
        return replace(section, title=f"Out of date: {section.title}", blocks=blocks)
    cautions = result.cautions()
    for caution in cautions:
        print_note(f"{result.path}: {caution}")
    return replace(section, blocks=[*map(Caution, cautions), *section.blocks])


def _short_name(folder: Path, among: list[Path]) -> str:
    """The fewest last parts of its path that no other folder ends in."""
    endings = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
    return "/".join(next(end for end in endings if sum(each.parts[-len(end) :] == end for each in among) == 1))
