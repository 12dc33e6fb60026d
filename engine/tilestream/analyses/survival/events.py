"""Which values of a column mean that the event happened. Where that is not certain, the user is asked."""

import re
from collections.abc import Sequence

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...core.errors import InputError
from ..common.label_values import is_doubtful, known_values, patient_counts, with_counts, words_of
from .settings import OutcomeSettings

_YES = re.compile(r"1|1[.,]0+|y|yes|true", re.IGNORECASE)
_NO = re.compile(r"0|0[.,]0+|n|no|false", re.IGNORECASE)
# With cBioPortal's, such as "1:Recurred/Progressed" and "0:DiseaseFree".
_EVENT = re.compile(r"1:.*|dead|deceased", re.IGNORECASE)
_CENSORED = re.compile(r"0:.*|alive|living", re.IGNORECASE)

# A yes or a 1 is an event only in a column whose name holds a word of the first kind, and none of the second.
_NAMES_AN_EVENT = re.compile(
    r"event|dea(d|th)|died|deceased|mortality|recur|relaps|progress|metasta|fail|new tumou?r"
    r"|\b(e|status|os|dss|css|dfs|dfi|pfs|pfi|rfs|efs|dmfs|bcr)\b"
)
_MAY_NAME_NO_EVENT = re.compile(
    r"cens|cnsr|alive|living|free|surviv(?!al event)|vital|remission|\bnon|\b(no|not|never|without)\b"
)


def read_events(cohort: Cohort, settings: OutcomeSettings) -> list[bool | None]:
    """For each member, whether the event happened, or None if that is missing or unknown."""
    cells = _cells(cohort, settings)
    events = _event_values(cohort, cells, settings)
    return [cell in events if cell else None for cell in cells]


def describe_events(cohort: Cohort, settings: OutcomeSettings, events: dict[str, bool]) -> str:
    """A sentence on which values were read as the event. `events` is by patient."""
    cells, sides = _cells(cohort, settings), []
    for side in (True, False):
        own = [cell * (events[m.patient_id] is side) for m, cell in zip(cohort.members, cells, strict=True)]
        sides.append(with_counts(patient_counts(cohort, own)))
    return f"In {settings.event}, the event is {sides[0]}. Censored is {sides[1]}."


def named_values(settings: OutcomeSettings) -> list[str]:
    return [*(settings.event_value or ()), *(settings.censored_value or ())]


def _cells(cohort: Cohort, settings: OutcomeSettings) -> list[str]:
    assert settings.event
    return known_values(cohort, settings.event, named_values(settings))


def _event_values(cohort: Cohort, cells: list[str], settings: OutcomeSettings) -> list[str]:
    assert settings.event
    column, counts = settings.event, patient_counts(cohort, cells)

    def refuse(values: Sequence[str], cause: str) -> InputError:
        members = [member for member, cell in zip(cohort.members, cells, strict=True) if cell in values]
        return InputError(f"{cohort.place(column, members or cohort.members)}: among {with_counts(counts)}, {cause}")

    def among(wanted: Sequence[str]) -> list[str]:
        return [cell for cell in counts if cell in wanted or canonical_value(cell) in map(canonical_value, wanted)]

    if not settings.event_value:
        ask = "say which means an event with --event-value"
        codes = [cell for cell in counts if _YES.fullmatch(cell) or _NO.fullmatch(cell)]
        words = [cell for cell in counts if _EVENT.fullmatch(cell) or _CENSORED.fullmatch(cell)]
        if unknown := [cell for cell in counts if cell not in (*codes, *words)]:
            raise refuse(unknown, f"{unknown[0]!r} is no known coding; {ask}")
        name = words_of(column)
        if codes and (_MAY_NAME_NO_EVENT.search(name) or not _NAMES_AN_EVENT.search(name)):
            raise refuse(codes, f"either may mean censored, by the column's name; {ask}")
        events = [cell for cell in counts if _YES.fullmatch(cell) or _EVENT.fullmatch(cell)]
        if reversed_codes := [cell for cell in events if _MAY_NAME_NO_EVENT.search(words_of(cell))]:
            raise refuse(reversed_codes, f"{reversed_codes[0]!r} may mean censored; {ask}")
        return events

    if absent := [value for value in settings.event_value if not among([value])]:
        raise refuse([], f"there are no events of the kind {absent[0]!r}; check --event-value")
    events, censored = among(settings.event_value), among(settings.censored_value or [])
    if both := sorted({*events} & {*censored}):
        raise InputError(f"{both[0]!r} is both an --event-value and a --censored-value; give it once")
    others = [cell for cell in counts if cell not in (*events, *censored)]
    if len(others) > (0 if settings.censored_value else 1) or any(map(is_doubtful, others)):
        rarest = min(others, key=counts.__getitem__)
        remedy = "name each with --event-value or --censored-value, or leave it out with --where"
        raise refuse([rarest], f"{rarest!r} may or may not mean censored; {remedy}")
    return events
