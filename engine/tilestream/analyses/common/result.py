"""What the result of every analysis offers."""

from abc import ABC, abstractmethod

from ...runs.results.reader import Result
from .blocks import STYLE, Section


class AnalysisResult(Result, ABC):
    """A result folder, read as the analysis that wrote it."""

    @abstractmethod
    def summary(self) -> str:
        """The text that the command prints."""

    @abstractmethod
    def section(self) -> Section:
        """Its part of the report."""

    @property
    def failure(self) -> str:
        """A sentence if some slides could not be used, and otherwise ""."""
        return ""

    def _repr_html_(self) -> str:
        """Notebooks show the result's section of the report."""
        return f'<style>{STYLE}</style><div class="tilestream">{self.section().to_html()}</div>'
