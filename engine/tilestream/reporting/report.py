"""Gathers the slides and results of a run into one HTML page."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from importlib.metadata import version
from pathlib import Path

from ..analyses.common.blocks import (
    Block,
    Caution,
    Collapsed,
    Picture,
    Section,
    TableBlock,
    Text,
    Tile,
    cautions,
    collapsed,
)
from ..analyses.common.rendering import STYLE, data_url, load_template
from ..analyses.common.result import AnalysisResult
from ..analyses.registry import ANALYSES
from ..analyses.results import result_class
from ..core.atomic_writes import replace_file
from ..core.errors import InputError, one_line
from ..core.notation import counted
from ..core.settings import as_list
from ..pretraining.evaluation.result import KIND as EVALUATE, EvaluationResult, describe_split
from ..runs.copies import content_of
from ..runs.pixels import RunPixels
from ..runs.results.provenance import find_run
from ..runs.results.reader import Result, default_output, print_note, result_folders
from ..runs.run import Run
from . import slides as slides_section
from .settings import ReportConfig
from .summary import warnings_of

MOST_BYTES = 18_000_000
"""Mail encodes a file of this size in just under 25 MB, which is a common limit."""

_GENERATOR = b'<meta name="generator" content="tilestream">'
_HEAD_BYTES = 1024
_ENCODERS_IN_FINDING = 3
_OUTDATED = "The tiles, features or results that this was computed from have changed. Run its command again."
_CHANGED = "This may not reflect the current slides, decisions or tables. The section says why, and what to run again."

PictureUrls = dict[Picture | Tile, str]


def _evaluation_section(result: EvaluationResult) -> Section:
    metrics = result.metrics
    meaning = "The probes' scores are balanced accuracies."
    blocks: list[Block] = [Text(f"The encoders were tested on {describe_split(metrics)} {meaning}")]
    for rows in filter(None, (result.score_rows(), result.difference_rows())):
        header = [title if title == "kNN" else title[0].upper() + title[1:] for title in rows[0]]
        blocks.append(TableBlock(header, [list(row.values()) for row in rows]))
    scores = [f"{row['linear probe']} for {row['encoder']}" for row in result.score_rows()]
    more = " The section has the other encoders." if scores[_ENCODERS_IN_FINDING:] else ""
    finding = f"A linear probe has a balanced accuracy of {', and '.join(scores[:_ENCODERS_IN_FINDING])}.{more}"
    # Except for those on leaks, the notes of `evaluate` describe its inputs.
    serious = [each for each in cautions(metrics["notes"]) if isinstance(each, Caution) and each.level == "serious"]
    inputs = [Text(note) for note in metrics["notes"] if Caution(note, "serious") not in serious]
    return Section("Comparison of encoders", finding, [*serious, *blocks, *collapsed("Inputs", inputs)])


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
    left_out = list[str]()
    by_folder = _result_sections(run, list(dict.fromkeys(folder.resolve() for folder in folders)), left_out)
    sections = {path / "masks": slides_section.section(RunPixels(run, slides), settings.masks)} | by_folder

    def page(urls: PictureUrls) -> bytes:
        shown = list(sections.values())
        if left_out:
            finding = f"This page lacks {counted(len(left_out), 'damaged section')}."
            shown.append(Section("Left out", finding, [Caution(each, "serious") for each in left_out]))
        text = load_template(Path(__file__).with_name("page.html")).render(
            title=settings.title or path.resolve().name,
            note=settings.note,
            style=STYLE,
            sections=shown,
            serious=warnings_of(shown, "serious"),
            notes=warnings_of(shown, "note"),
            urls=urls,
            not_shown=sum(picture not in urls for section in shown for picture, _ in section.pictures()),
            version=version("tilestream"),
            today=date.today(),
        )
        return text.encode(errors="backslashreplace")

    text_bytes = len(page({picture: "" for section in sections.values() for picture, _ in section.pictures()}))
    urls = _encode_pictures(sections, MOST_BYTES - text_bytes, left_out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page(urls))
    except OSError as error:
        raise InputError(f"cannot write {out} ({error.strerror}); choose another --out") from error
    return Report(out, left_out)


def _encode_pictures(sections: dict[Path, Section], room: int, left_out: list[str]) -> PictureUrls:
    """Encodes the pictures in the order of their ranks, until the page is full. Removes sections with damaged ones."""
    ranked = [(rank, folder, each) for folder, section in sections.items() for each, rank in section.pictures()]
    urls = PictureUrls()
    for _, folder, picture in sorted(ranked, key=lambda each: each[0]):
        if folder not in sections:
            continue
        url = None
        with _left_out_if_damaged(folder, left_out):
            url = data_url(picture.image, picture.most_pixels)
        if url is None:
            del sections[folder]
        elif (room := room - len(url)) < 0:
            break
        else:
            urls[picture] = url
    return urls


def _result_sections(run: Run, folders: list[Path], left_out: list[str]) -> dict[Path, Section]:
    """The section of each result, in the order of the analyses. A damaged result costs only its own section."""
    results = list[AnalysisResult | EvaluationResult]()
    for folder in folders:
        with _left_out_if_damaged(folder, left_out):
            result = Result(folder)
            if missing := [name for name in result.facts["files"] if not (folder / name).exists()]:
                raise InputError(f"{missing[0]} is gone; run `tilestream {result.kind}` again")
            results.append((EvaluationResult if result.kind == EVALUATE else result_class(result.kind))(folder))
    # The sort is stable, so the run's own clusters come before included ones, and keep their plain numbers.
    results.sort(key=lambda each: [EVALUATE, *ANALYSES].index(each.kind))
    sections = {}
    for each in results:
        with _left_out_if_damaged(each.path, left_out):
            section = _evaluation_section(each) if isinstance(each, EvaluationResult) else each.section_among(results)
            sections[each.path] = _with_history(section, each, run)
    titles = Counter(section.title for section in sections.values())
    for folder, section in sections.items():
        if titles[section.title] > 1:
            sections[folder] = replace(section, title=f"{section.title} ({_short_name(folder, folders)})")
    return sections


@contextmanager
def _left_out_if_damaged(folder: Path, left_out: list[str]) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, ValueError) as error:
        left_out.append(f"{folder} is left out: {one_line(error)}")


def _with_history(section: Section, result: Result, run: Run) -> Section:
    """Adds the rejected slides that the result left out, and what has changed since it was made."""
    blocks = list(section.blocks)
    if rejected := result.rejected:
        table = TableBlock(("Slide", "Comment"), list(rejected.items()))
        blocks.append(Collapsed(f"This result leaves out {counted(len(rejected), 'rejected slide')}", [table]))
    if fault := result.outdated():
        print_note(f"{result.path} is out of date: {fault}")
        # The summary should not repeat the warnings of a result whose numbers it does not show.
        hidden = [replace(each, level="general") if isinstance(each, Caution) else each for each in blocks]
        blocks = [
            Caution(f"This section is out of date: {fault}.", "serious", _OUTDATED),
            Collapsed("The outdated result", [Text(section.finding), *hidden]),
        ]
        return Section(f"Out of date: {section.title}", "This result is out of date, and should not be quoted.", blocks)
    changes = result.cautions()
    for change in changes:
        print_note(f"{result.path}: {change}")
    blocks[:0] = _rejected_only_here(result, run)
    return replace(section, blocks=[*(Caution(change, "serious", _CHANGED) for change in changes), *blocks])


def _rejected_only_here(result: Result, run: Run) -> list[Block]:
    """Each run has its own decisions, so a result of another run may include slides that this run rejects."""
    for recorded in result.facts.get("runs", ())[:1]:
        other = find_run(recorded, result.path)
        if not other or other.path.resolve() == run.path.resolve():
            continue
        names = sorted((run.rejected().keys() - other.rejected().keys()) & recorded["slides"].keys())
        records = {name: (run.record(name), other.record(name)) for name in names}
        if same := [name for name, (a, b) in records.items() if a and b and content_of(a) == content_of(b)]:
            text = (
                f"This result comes from another run, and includes slides that are rejected only in this run "
                f"({len(same):,}, such as {same[0]}). Reject them in {other.path} too, and run its command again."
            )
            return [Caution(text, "serious")]
    return []


def _short_name(folder: Path, among: list[Path]) -> str:
    """The shortest end of the folder's path that tells it from the other folders."""
    endings = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
    return "/".join(next(end for end in endings if sum(each.parts[-len(end) :] == end for each in among) == 1))
