"""How an analysis read its tables and labels."""

from ..runs.results import Result


def input_notes(result: Result) -> list[str]:
    """Sentences on the id columns and the label's values. Results of version 0.3.0 have none."""
    return [*result.facts.get("table_notes", ()), *result.facts.get("label_notes", ())]
