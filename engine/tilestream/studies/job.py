"""Checks every step of a study, then runs those that are out of date."""

import os
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..core.errors import InputError
from ..runs.results.reader import default_output, result_folders
from ..storage.urls import locate
from .encoder_code import code_files
from .file import Step, read_steps, unknown
from .redo import redo_arguments, set_aside_pretraining
from .step_cache import Stamps, of_inputs, other_version

# The results that a command finds in its run by itself.
_READS = {
    "heatmap": ("classify",),
    "morphometry": ("classify", "heatmap", "translate"),
    "translate": ("heatmap",),
    "expression": ("classify",),
}
# These try only the slides that failed. Any other command would do all its work again.
_RETRY_SLIDES = ("embed", "tile")


class Commands(Protocol):
    keys: Mapping[str, Collection[str]]

    def arguments(self, step: Step) -> list[str]:
        """Its command line. Raises `InputError` for a value that the command would refuse."""

    def paths(self, step: Step) -> list[str]:
        """The files and folders that it names and needs."""

    def run(self, arguments: list[str], ranks: int) -> int: ...


@dataclass(frozen=True)
class _Planned:
    step: Step
    arguments: list[str]
    out: Path
    run: Path
    inputs: list[Path]
    slides: list[str]

    def reads(self) -> list[Path]:
        """A report also shows whatever results its run holds by now."""
        found = result_folders(self.run) if self.step.command == "report" else ()
        return sorted({*self.inputs, *found} - {self.out})


def run_study(
    path: Path,
    commands: Commands,
    say: Callable[[str], object],
    changes: Sequence[str] = (),
    redo: Sequence[str] = (),
    dry_run: bool = False,
) -> int:
    """The exit status. Paths count from the file's folder."""
    steps = read_steps(path, commands.keys, changes)
    names = {name for step in steps for name in (step.table, step.name)}
    if odd := next((name for name in redo if name not in names), None):
        raise unknown("--redo finds no step", odd, names)
    with chdir(path.absolute().parent):
        plan, stale, worst = list[_Planned](), list[Path](), 0
        for step in steps:
            with _blaming(step):
                plan.append(_planned(step, commands, [each.out for each in plan]))
        stamps, retrained = Stamps(), list[Path]()
        for each in plan:  # before any step changes what a later one read
            with _blaming(each.step):
                stamps.migrate(each.out, each.arguments, each.reads(), each.slides)
        for number, each in enumerate(plan, 1):
            step, heading, started = each.step, f"[{number}/{len(plan)}] {each.step.name}", time.perf_counter()
            waits = any(_overlap(out, read) for out in stale for read in each.inputs)
            is_asked_for = bool({step.table, step.name} & {*redo})
            # A run refuses to mix two encoders, so one whose encoder was trained again is embedded afresh.
            encoders = [_path(str(name)) for name in step.values.get("encoder", ())] * (step.command == "embed")
            is_redone = is_asked_for or any(_overlap(out, encoder) for out in retrained for encoder in encoders)
            arguments = redo_arguments(each.arguments) if is_redone else each.arguments
            retrains = is_redone and step.command == "pretrain"
            retrained += [each.out] * retrains
            with _blaming(step):
                inputs = of_inputs(each.arguments, each.reads(), each.slides)
                status = None if waits or is_redone else stamps.last_status(each.out, inputs)
                if status == 0 or (status and step.command not in _RETRY_SLIDES):
                    made_by = f", as tilestream {old} made it" if (old := other_version(each.out)) else ""
                    say(f"{heading}: up to date{made_by}" + ", though some slides failed" * status)
                elif dry_run and status:
                    say(f"{heading}: would try its failed slides again")
                elif dry_run:
                    stale.append(each.out)
                    say(f"{heading}: would run tilestream {shlex.join(arguments)}")
                    continue
                else:
                    say(heading)
                    if retrains and (kept := set_aside_pretraining(each.out)):
                        say(f"the earlier encoder and its training state are kept in {kept}")
                    if (status := commands.run(arguments, step.ranks)) > 1:
                        return status
                    stamps.add(each.out, inputs, status)
                    say(f"{heading}: {time.perf_counter() - started:.1f} s")
            worst = max(worst, status)
    return 0 if dry_run else worst


@contextmanager
def _blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"[{step.name}]: {error}") from error


def _planned(step: Step, commands: Commands, earlier: list[Path]) -> _Planned:
    arguments = commands.arguments(step)
    texts = {key: [str(value) for value in values] for key, values in step.values.items()}
    run = _path(next(iter(texts.get("run") or texts.get("runs") or ()), "."))
    out = _path(texts["out"][0]) if texts.get("out") else default_output(run, step.command)
    if out in earlier:
        raise InputError(f"an earlier step writes {out} too; give each its own out, such as one with {{NAME}} in it")
    needed = [text for text in commands.paths(step) if isinstance(locate(text), Path)]
    for each in map(_path, needed):
        if not each.exists() and not any(_overlap(each, made) for made in earlier):
            raise InputError(f"{each.absolute()} does not exist, and no earlier step makes it; check the path")

    slides = [
        text
        for text in texts.get("slides", ())
        if not any(map(_path(text).is_relative_to, earlier)) and not Path(text, "run.json").exists()
    ]
    # An encoder is a name or a path, and a model is a result or the run that holds one.
    inputs = [_path(text) for text in (*needed, *texts.get("encoder", ())) if text not in slides]
    inputs += [_path(str(file)) for text in texts.get("encoder", ()) for file in code_files(text)]
    inputs += [default_output(_path(text), step.command) for text in texts.get("model", ())]
    inputs += [default_output(run, kind) for kind in _READS.get(step.command, ())]
    if step.command == "report":
        inputs += earlier
    return _Planned(step, arguments, out, run, inputs, slides)


def _path(text: str) -> Path:
    """One spelling for each, also where the file gives it in full."""
    path = Path(os.path.abspath(text))  # noqa: PTH100
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)
