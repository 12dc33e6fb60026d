"""Sentences that tell the user how their tables were read."""

from .join import Join

_MOST_EXAMPLES = 3


def describe_tables(join: Join, site_columns: list[str | None]) -> list[str]:
    notes = []
    for each, id_columns, site_column in zip(join.joined, join.id_columns, site_columns, strict=True):
        table = each.table
        roles: dict[str, list[str | None]] = {
            "slides": [each.slide_column],
            "patients": [column.key for column in id_columns],
            "sites": [site_column],
        }
        used = [
            f"{role} from {' and '.join(repr(table.titles[key]) for key in keys if key)}"
            for role, keys in roles.items()
            if any(keys)
        ]
        header = f" (header in row {table.header_line})" if table.header_line > 1 else ""
        notes.append(f"Columns of {table.path.name}{header}: {', '.join(used)}.")
        if not table.encoding.lower().startswith("utf"):
            notes.append(
                f"{table.path.name} was read as {table.encoding}. If letters look wrong, save it as CSV UTF-8."
            )
    if not any(each.slide_column and each.patient_column for each in join.joined) and join.patient_of:
        notes.append("Each slide's patient comes from the slide's name.")
    return notes


def describe_merged_ids(join: Join) -> list[str]:
    patients = sorted({member.patient_id for member in join.members})
    merged = [ids for patient in patients if len(ids := join.merged_ids[patient]) > 1]
    if not merged:
        return []
    examples = "; ".join(" = ".join(ids[:4]) + " = ..." * (len(ids) > 4) for ids in merged[:_MOST_EXAMPLES])
    count = "1 patient" if len(merged) == 1 else f"{len(merged):,} patients"
    return [
        f"{sum(map(len, merged)):,} ids were merged into {count} because they share another identifier "
        f"({examples}{'; ...' * (len(merged) > _MOST_EXAMPLES)}). If a column does not identify people, rename it."
    ]
