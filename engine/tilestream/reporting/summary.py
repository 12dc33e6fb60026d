"""The start of the report: what each section found, and what the reader must know before quoting it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..analyses.common.blocks import Caution, Section


@dataclass(frozen=True)
class SummaryWarning:
    text: str
    sections: list[int]
    """The positions of the sections that give this warning."""


def warnings_of(sections: Sequence[Section], level: str) -> list[SummaryWarning]:
    """The cautions of one level. A caution that several sections share appears once."""
    found = dict[str, dict[int, None]]()
    for position, section in enumerate(sections):
        for block in section.all_blocks():
            if isinstance(block, Caution) and block.level == level:
                found.setdefault(block.brief or block.text, {})[position] = None
    return [SummaryWarning(text, list(positions)) for text, positions in found.items()]
