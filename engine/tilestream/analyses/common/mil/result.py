"""What the results of `classify`, `regress` and `survival` have in common."""

from abc import abstractmethod

from ....core.errors import InputError
from ..blocks import Block, Collapsed, Picture, TableBlock
from ..result import AnalysisResult
from .stored import FoldModels

TISSUES = {"whole": "whole tissue", "annotated": "annotated tissue", "selected": "selected tiles"}


class ModelResult(AnalysisResult):
    """A result that has saved its models."""

    @abstractmethod
    def fold_models(self, name: str | None = None) -> FoldModels:
        """The attention model of each fold. `name` chooses among the attention models of a survival result."""

    def _refuse_model_name(self, name: str | None) -> None:
        if name:
            raise InputError(f"a result of `{self.kind}` has only one kind of model; leave out --model-name")

    def _fold_block(self, table: TableBlock) -> Collapsed:
        blocks: list[Block] = [table]
        if self._has("validation.png"):
            caption = "Each fold kept the model with the lowest loss on its validation patients."
            blocks.append(Picture(self.path / "validation.png", caption, 420))
        return Collapsed("Metrics of each fold", blocks)

    def _has(self, file: str) -> bool:
        return file in self.facts["files"]


def describe_model(model: str, tissue: str, magnification: str) -> str:
    """For example "CLAM-SB on whole tissue at 20x"."""
    text = f"{model} on {TISSUES[tissue]}"
    return text if magnification == "unknown" else f"{text} at {magnification}"
