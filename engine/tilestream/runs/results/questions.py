"""Tells whether two results answer the same question, and names a result by what sets it apart."""

import re
import sys
import zlib
from pathlib import PurePath
from typing import Any

from ...core.settings import as_list

Facts = dict[str, Any]

# These say how the work is done. Any other setting is part of the question unless its analysis says otherwise,
# so a new option can never cause a result to be lost.
_EXECUTION_SETTINGS = {"device", "precision", "no_cuda_graph", "restart", "checkpoint_minutes", "compile"}
_NAMED_FIRST = ("label", "target", "query", "time", "event", "where", "k")
_PARTS_OF_A_NAME, _LONGEST_PART = 2, 48


def changed_settings(earlier: Facts, later: Facts) -> Facts:
    """Returns the earlier result's value of every setting in which the two questions differ."""
    old, new = (each.get("settings", {}) | each.get("question", {}) for each in (earlier, later))
    if "question" not in earlier:
        # Version 0.3.0 stored the resolved label and the query among its facts, and paths as they were typed.
        resolved = [
            name for name in ("label", "target", "query") if name in earlier and name in later.get("question", ())
        ]
        old |= {name: earlier[name] for name in resolved}
        new |= {name: value for name, value in later["settings"].items() if name not in resolved}
    ignored = _not_in_question(later)
    changed = {
        name: old.get(name)
        for name in old | new
        if name not in ignored and (old.get(name) or None) != (new.get(name) or None)
    }
    if "question" not in earlier and "tables" in new:
        # It did not store its tables, so it may be about other patients.
        changed = {name: value for name, value in changed.items() if name in old} or {"version": earlier["version"]}
    if earlier.get("runs") and later.get("runs"):
        # A run that is recorded without its encoder gave only its decisions on slides.
        old_runs, new_runs = ([run for run in each["runs"] if "encoder" in run] for each in (earlier, later))
        for name, key in (("run", "path"), ("encoder", "encoder")):
            values = [run[key] for run in old_runs]
            if values != [run[key] for run in new_runs]:
                changed[name] = [run["absolute"] for run in old_runs] if name == "run" else values
    return changed


def question_checksum(facts: Facts) -> str:
    asked = facts.get("settings", {}) | facts.get("question", {})
    items = sorted((name, repr(value)) for name, value in asked.items() if name not in _not_in_question(facts))
    return f"{zlib.crc32(repr(items).encode()):08x}"


def suffix_for(changed: Facts) -> str:
    """Returns the end of a folder's name, such as `label-p16`."""
    names = sorted(changed, key=lambda name: (name not in _NAMED_FIRST, changed[name] is None))
    named = [name for name in names if name in _NAMED_FIRST] or names
    parts = (_part(name, changed[name]) for name in named[:_PARTS_OF_A_NAME])
    return ".".join(map(_as_file_name, parts))


def _not_in_question(facts: Facts) -> set[str]:
    return _EXECUTION_SETTINGS.union(facts.get("not_in_question", ()))


def _as_file_name(text: str) -> str:
    encoding = sys.getfilesystemencoding()
    shortened = re.sub(r"[^\w.]+", "-", text).encode(encoding, "ignore")[:_LONGEST_PART]
    return shortened.decode(encoding, "ignore").strip("-.")


def _part(name: str, value: Any) -> str:
    if value is None or value is False:
        return f"without-{name}"
    if value is True:
        return name
    items = value.values() if isinstance(value, dict) else as_list(value)
    return "-".join([name, *(PurePath(str(item)).name for item in items)])
