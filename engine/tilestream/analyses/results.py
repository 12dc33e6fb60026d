"""Opens a result folder as the typed result of its analysis."""

from importlib import import_module
from pathlib import Path

from ..core.errors import InputError
from ..core.settings import StrPath
from ..pretraining.evaluation.result import KIND as EVALUATE, EvaluationResult
from ..runs.results.reader import Result
from .common.result import AnalysisResult
from .registry import ANALYSES


def open_result(path: StrPath) -> AnalysisResult | EvaluationResult:
    """Open the folder that an analysis or `evaluate` wrote. It is refused if its inputs have changed since."""
    kind = Result(Path(path)).kind
    return (EvaluationResult if kind == EVALUATE else result_class(kind))(Path(path), kind)


def result_class(kind: str) -> type[AnalysisResult]:
    """The return type of an analysis's function, which is defined in the `result` module beside it."""
    if kind not in ANALYSES:
        raise InputError(f"this version of tilestream has no analysis named {kind!r}; upgrade it")
    function = ANALYSES[kind].function
    module = import_module("..result", function.__module__)
    return getattr(module, function.__annotations__["return"])
