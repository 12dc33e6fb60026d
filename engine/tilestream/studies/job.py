"""Checks every step of a study, and then runs those that are out of date."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.atomic_writes import replace_file
from ..core.errors import InputError
from ..core.jobs import Job
from ..core.redaction import redact
from ..core.settings import as_list, flag
from ..core.user_code import code_files, is_reference
from ..runs.decisions import DECISIONS
from ..runs.results.reader import default_output, result_folders
from ..storage.urls import locate
from .file import Step, read_steps, unknown_name
from .settings import STEP_JOBS, StudyConfig
from .step_cache import input_digest, made_by_other_version, record_step, stored_status
from .torchrun import pretrain_under_torchrun

# These jobs retry only the slides that failed. Any other job would do all of its work again.
_RETRY_FAILED_SLIDES = ("embed", "tile", "predict")
# A job that resumes its work has one of these switches, which makes it start again.
_RESTART_SWITCHES = ("redo", "restart")
_CREATED_IF_ABSENT = ("out", "plan_cache", "local_cache")


@dataclass(frozen=True)
class StudyResult:
    outputs: dict[str, Path] = field(default_factory=dict)
    """The file or folder of each step, by the step's name."""
    executed: list[str] = field(default_factory=list)
    """The steps that ran, or that would run after a dry run. The others were up to date."""
    incomplete: list[str] = field(default_factory=list)
    """The steps in which some slides failed."""
    message: str = ""

    def summary(self) -> str:
        return self.message

    @property
    def failure(self) -> str:
        return f"some slides failed in {', '.join(self.incomplete)}" if self.incomplete else ""


@dataclass(frozen=True)
class _CheckedStep:
    step: Step
    out: Path
    run: Path
    inputs: list[Path]
    slides: list[str]
    encoders: list[Path]

    def input_digest(self) -> str:
        # A report also shows whatever results and decisions its run holds by now.
        shown = [*result_folders(self.run), self.run / DECISIONS] if self.step.job.name == "report" else ()
        return input_digest(self.step, sorted({*self.inputs, *shown} - {self.out}), self.slides)


def run(config: StudyConfig) -> StudyResult:
    path = Path(config.file)
    if config.new:
        _write_template(config.new, path)
        return StudyResult(message=f"wrote {path}; edit the values at its top, and then run it")
    steps, redo = read_steps(path, STEP_JOBS, as_list(config.set)), set(as_list(config.redo))
    names = {name for step in steps for name in (step.table, step.name)}
    if unknown := sorted(redo - names):
        raise unknown_name("--redo finds no step", unknown[0], names)
    with chdir(path.absolute().parent):
        plan = list[_CheckedStep]()
        for step in steps:
            with _errors_name(step):
                plan.append(_check(step, [each.out for each in plan]))
        return _run_plan(list(_without_later_results(plan)), redo, config.dry_run)


def _without_later_results(plan: list[_CheckedStep]) -> Iterator[_CheckedStep]:
    """A job may look for several results in its run. One that a later step writes must not make it run again."""
    for number, each in enumerate(plan):
        looked_for = {default_output(each.run, kind) for kind in each.step.job.config_class.reads}
        later = looked_for & {other.out for other in plan[number + 1 :]}
        yield replace(each, inputs=[path for path in each.inputs if path not in later])


def _run_plan(plan: list[_CheckedStep], redo: set[str], dry_run: bool) -> StudyResult:
    result = StudyResult({each.step.name: each.out.absolute() for each in plan})
    # What a dry run would have written, and the encoders that are trained again.
    pending, retrained = list[Path](), list[Path]()
    for number, each in enumerate(plan, 1):
        step, heading = each.step, f"[{number}/{len(plan)}] {each.step.name}"
        # A run refuses to mix two encoders, so it is embedded again after its encoder was trained again.
        restarts = bool({step.table, step.name} & redo) or _any_overlap(retrained, each.encoders)
        if restarts and step.job.name == "pretrain":
            retrained.append(each.out)
        with _errors_name(step):
            inputs = each.input_digest()
            status = None if restarts or _any_overlap(pending, each.inputs) else stored_status(each.out, inputs)
            has_failures = bool(status)
            if status is not None and not (has_failures and step.job.name in _RETRY_FAILED_SLIDES):
                _say(f"{heading}: {_up_to_date(each.out, has_failures)}")
            elif dry_run and has_failures:
                _say(f"{heading}: would try its failed slides again")
            elif dry_run:
                _say(f"{heading}: would run {_command_line(step.job, _keywords(step, restarts))}")
                pending.append(each.out)
                result.executed.append(step.name)
            else:
                _say(heading)
                started = time.perf_counter()
                has_failures = _execute(each, restarts)
                record_step(each.out, inputs, int(has_failures))
                result.executed.append(step.name)
                _say(f"{heading}: {time.perf_counter() - started:.1f} s")
        if has_failures and not dry_run:
            result.incomplete.append(step.name)
    return result


def _execute(each: _CheckedStep, restarts: bool) -> bool:
    """Run a step's job, and return whether some of its slides failed."""
    step, keywords = each.step, _keywords(each.step, restarts)
    if restarts and step.job.name == "pretrain":
        from ..pretraining.folder import set_aside

        if kept := set_aside(each.out):
            _say(f"the earlier encoder and its training state are kept in {kept}")
    if step.ranks > 1:
        return pretrain_under_torchrun(keywords, step.ranks)
    try:
        has_failures = step.job.run_and_print(keywords)
    except InputError as error:
        # Days of training are not repeated unasked, for example after a rejected slide has changed the filter.
        is_trained = step.job.name == "pretrain" and (each.out / "encoder.json").exists()
        if is_trained and not isinstance(error.__cause__, OSError):
            raise InputError(f"{error}. `tilestream study FILE --redo {step.table}` trains it again") from error
        raise
    # The workers of the next step need the GPU's memory.
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return has_failures


def _keywords(step: Step, restarts: bool) -> dict[str, Any]:
    switches = {name: True for name in _RESTART_SWITCHES if restarts and name in step.job.options}
    return step.keywords | switches


def _check(step: Step, earlier: list[Path]) -> _CheckedStep:
    """Validate a step, and find what it reads and writes. `earlier` holds the outputs of the steps before it."""
    job = step.job
    job.configure(**step.keywords)
    texts = {key: [str(item) for item in as_list(value)] for key, value in step.keywords.items()}
    run = _normalised((texts.get("run") or texts.get("runs") or ["."])[0])
    out = _normalised(texts["out"][0]) if "out" in texts else default_output(run, job.name)
    if out in earlier:
        raise InputError(f"an earlier step writes {out} too; give each its own out, such as one with {{NAME}} in it")

    path_keys = [key for key in texts if job.options[key].is_path and key not in _CREATED_IF_ABSENT]
    needed = [text for key in path_keys for text in texts[key] if isinstance(locate(text), Path)]
    for path in map(_normalised, needed):
        if not path.exists() and not _any_overlap([path], earlier):
            raise InputError(f"{path.absolute()} does not exist, and no earlier step makes it; check the path")

    slides = [
        text
        for text in texts.get("slides", ())
        if not any(map(_normalised(text).is_relative_to, earlier)) and not Path(text, "run.json").exists()
    ]
    # An encoder is a name or a path, and a model is a result or the run that holds one.
    encoders = [_normalised(text) for text in texts.get("encoder", ())]
    functions = filter(is_reference, texts.get("encoder", []) + texts.get("segmenter", []) + texts.get("method", []))
    code = [file for function in functions for file in code_files(function)]
    inputs = [_normalised(text) for text in needed if text not in slides] + encoders
    inputs += [_normalised(text) for text in texts.get("init", ())]
    inputs += [_normalised(str(file)) for file in code]
    model_kinds = ("classify", "regress", "survival") if job.name == "predict" else (job.name,)
    inputs += [default_output(_normalised(text), kind) for text in texts.get("model", ()) for kind in model_kinds]
    inputs += [default_output(run, kind) for kind in job.config_class.reads]
    if job.name == "report":
        inputs += earlier
    return _CheckedStep(step, out, run, inputs, slides, encoders if job.name == "embed" else [])


def _write_template(name: str, path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists; choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, Path(__file__).with_name(f"{name}.toml").read_bytes())


def _up_to_date(out: Path, has_failures: bool) -> str:
    text = "up to date"
    if version := made_by_other_version(out):
        text += f", as tilestream {version} made it"
    if has_failures:
        text += ", though some slides failed"
    return text


def _command_line(job: Job, keywords: dict[str, Any]) -> str:
    """The command that does the same as a step, for a dry run to print."""
    flags, arguments = list[str](), list[str]()
    for name, option in job.options.items():
        for value in as_list(keywords.get(name)):
            if option.is_positional:
                arguments.append(redact(str(value)))
            else:
                flags.append(flag(name) if value is True else redact(f"{flag(name)}={value}"))
    return shlex.join(["tilestream", job.name, *flags, "--", *arguments])


@contextmanager
def _errors_name(step: Step) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"[{step.name}]: {error}") from error


def _say(line: str) -> None:
    sys.stdout.flush()
    print(line, file=sys.stderr, flush=True)


def _normalised(text: str) -> Path:
    """One spelling for each path: relative to the study's folder if it is inside it."""
    path = Path(os.path.abspath(text))  # noqa: PTH100
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _any_overlap(first: list[Path], second: list[Path]) -> bool:
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one in first for other in second)
