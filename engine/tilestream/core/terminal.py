"""Plain text for the terminal."""

from typing import Any


def format_table(rows: list[dict[str, Any]]) -> str:
    widths = {name: max(len(name), *(len(str(row[name])) for row in rows)) for name in rows[0]}
    lines = [{name: name for name in widths}, *rows]
    return "\n".join("  ".join(f"{line[name]!s:{width}}" for name, width in widths.items()).rstrip() for line in lines)
