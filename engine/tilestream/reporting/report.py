"""Gathers the slides and results of a run into one HTML page."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from importlib.metadata import version
from pathlib import Path

from ..analyses.common.blocks import STYLE, Block, Caution, Collapsed, Section, TableBlock, Text, load_template
from ..analyses.registry import ANALYSES
from ..analyses.results import result_class
from ..core.atomic_writes import replace_file
from ..core.errors import InputError, one_line
from ..core.settings import as_list
from ..pretraining.evaluation.result import KIND as EVALUATE, EvaluationResult, describe_split
from ..runs.pixels import RunPixels
from ..runs.results.reader import Result, default_output, print_note, result_folders
from ..runs.run import Run
from . import slides as slides_section
from .settings import ReportConfig

_GENERATOR = b'<meta name="generator" content="tilestream">'
_HEAD_BYTES = 1024


def _evaluation_section(result: EvaluationResult) -> Section:
    metrics = result.metrics
    meaning = "The probes' scores are balanced accuracies, and every score has its 95% confidence interval."
    blocks: list[Block] = [Text(f"The encoders were tested on {describe_split(metrics)} {meaning}")]
    for rows in filter(None, (result.score_rows(), result.difference_rows())):
        header = [title if title == "kNN" else title[0].upper() + title[1:] for title in rows[0]]
        blocks.append(TableBlock(header, [list(row.values()) for row in rows]))
    return Section("Comparison of encoders", [*blocks, *map(Caution, metrics["notes"])])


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
            if _GENERATOR not in file.read(_HEAD_BYTES):
                raise InputError(f"{out} exists and is not a report; choose another --out")
    folders = list(result_folders(path))
    for other in as_list(settings.include):
        if not (found := list(result_folders(other))):
            raise InputError(f"{other} holds no result; give --include an analysis's --out folder")
        folders += found
    sections, left_out = _result_sections(list(dict.fromkeys(folder.resolve() for folder in folders)))
    slides_part = slides_section.section(RunPixels(run, slides), settings.masks)
    page = load_template(Path(__file__).with_name("page.html")).render(
        title=settings.title or path.resolve().name,
        note=settings.note,
        style=STYLE,
        sections=[(slides_part.title, slides_part.to_html()), *sections],
        version=version("tilestream"),
        today=date.today(),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, page.encode(errors="backslashreplace"))
    return Report(out, left_out)


def _result_sections(folders: list[Path]) -> tuple[list[tuple[str, str]], list[str]]:
    """The title and HTML of each result, and why any was left out. A damaged result costs only its own section."""
    found, left_out = list[tuple[int, Path, Section]](), list[str]()
    for folder in folders:
        with _left_out_if_damaged(folder, left_out):
            result = Result(folder)
            if missing := [name for name in result.facts["files"] if not (folder / name).exists()]:
                raise InputError(f"{missing[0]} is gone; run `tilestream {result.kind}` again")
            found.append(([EVALUATE, *ANALYSES].index(result.kind), folder, _section(result)))
    titles, rendered = Counter(section.title for *_, section in found), []
    for _, folder, section in sorted(found, key=lambda each: each[:2]):
        if titles[section.title] > 1:
            section = replace(section, title=f"{section.title} ({_short_name(folder, folders)})")
        with _left_out_if_damaged(folder, left_out):
            rendered.append((section.title, section.to_html()))
    if left_out:
        rendered.append(("Left out", Section("Left out", list(map(Caution, left_out))).to_html()))
    return rendered, left_out


@contextmanager
def _left_out_if_damaged(folder: Path, left_out: list[str]) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, ValueError) as error:
        left_out.append(f"{folder} is left out: {one_line(error)}")


def _section(result: Result) -> Section:
    if result.kind == EVALUATE:
        section = _evaluation_section(EvaluationResult(result.path))
    else:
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
    """The shortest end of the folder's path that tells it from the other folders."""
    endings = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
    return "/".join(next(end for end in endings if sum(each.parts[-len(end) :] == end for each in among) == 1))
