"""Reads each patient's time and event from the tables. Anything ambiguous is refused with a request to clarify it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...core.errors import InputError
from ..common.label_values import is_doubtful, known_values, patient_counts, reasons_for_missing, with_counts, words_of
from ..common.numeric_values import value_by_patient
from .settings import DAYS_IN, OutcomeSettings

_MIN_PATIENTS, _MIN_EVENTS = 10, 5
_MAX_YEARS = 120

_ONE, _ZERO = re.compile(r"1([.,]0+)?"), re.compile(r"0([.,]0+)?")
_YES, _NO = re.compile(r"y|yes|true", re.IGNORECASE), re.compile(r"n|no|false", re.IGNORECASE)
# These include cBioPortal's values, such as "1:Recurred/Progressed" and "0:DiseaseFree".
_EVENT_VALUE = re.compile(r"1:.*|dead|deceased", re.IGNORECASE)
_CENSORED_VALUE = re.compile(r"0:.*|alive|living", re.IGNORECASE)

# A name is understood only if every word in it is known, since any other word could reverse its meaning.
_EVENT_WORD = re.compile(
    r"events?|dead|deaths?|died|deceased|mortality|recur(red|rence|rent)?|relapsed?|progress(ed|ion)"
    r"|metasta(sis|ses|tic|sised|sized)|fail(ed|ure)"
)
_NEUTRAL_WORD = re.compile(
    r"status|flag|indicator|ind|observed|occurred|has|had|is|was|any|all|cause|overall|specific|dx|treatment"
    r"|tumou?r|cancer|disease|local|regional|locoregional|distant|biochemical|or|of|from|with|within|at|by|in"
)
_TIME_POINT = re.compile(r"\b\d+ ?(y|yrs?|years?|m|mo|months?|d|days?)\b")
_ENDPOINT_ABBREVIATION = re.compile(r"\b(os|dss|css|dfs|dfi|pfs|pfi|rfs|efs|dmfs|bcr)\b")
_ENDPOINT_IN_FULL = re.compile(r"\b(\w+ free )?(survival|interval)\b")
_STATUS_COLUMN = re.compile(rf"e|status|{_ENDPOINT_ABBREVIATION.pattern}( (status|flag|indicator|ind))?")


@dataclass(frozen=True)
class PatientOutcome:
    days: float
    event: bool
    stratum: str


def read_outcomes(cohort: Cohort, settings: OutcomeSettings) -> dict[str, PatientOutcome]:
    """Returns the outcome of each patient. Rows without an outcome are excluded from the cohort."""
    assert settings.time and settings.event
    members, cells = cohort.members, _event_cells(cohort, settings)
    event_values = (
        _given_event_values(cohort, cells, settings)
        if settings.event_value
        else _certain_event_values(cohort, cells, settings.event)
    )
    events = [cell in event_values if cell else None for cell in cells]
    days = _days(cohort, settings.time, settings)
    if settings.follow_up:
        days = _with_follow_up(cohort, events, days, settings)
    censoring_column = settings.follow_up or settings.time

    event_of = value_by_patient(cohort, settings.event, events)
    days_of = value_by_patient(cohort, censoring_column, days)
    stratum_of = read_strata(cohort, settings.strata)
    for has_event, remedy in ((True, "check --time"), (False, "give the column of their last contact as --follow-up")):
        group = [member for member in members if event_of.get(member.patient_id) is has_event]
        if len(group) > 1 and not any(member.patient_id in days_of for member in group):
            cause = f"no patient {'with' if has_event else 'without'} an event has a time"
            raise InputError(f"{cohort.place(settings.time, group)}: {cause}; {remedy}")

    reasons = reasons_for_missing(cohort, settings.event, _named_values(settings))
    missing_strata = reasons_for_missing(cohort, settings.strata) if settings.strata else [""] * len(members)
    for row, time in enumerate(days):
        column = settings.time if events[row] else censoring_column
        if not time:
            reasons[row] = reasons[row] or (f"no {column}" if time is None else f"{column} is 0")
        reasons[row] = reasons[row] or missing_strata[row]
    cohort.exclude(reasons)
    patients = {member.patient_id for member in cohort.members}
    return {each: PatientOutcome(days_of[each], event_of[each], stratum_of.get(each, "")) for each in patients}


def read_strata(cohort: Cohort, column: str | None) -> dict[str, str]:
    """The stratum of each patient who has one."""
    return value_by_patient(cohort, column, [cell or None for cell in known_values(cohort, column)]) if column else {}


def describe_events(cohort: Cohort, settings: OutcomeSettings, outcomes: dict[str, PatientOutcome]) -> str:
    """Says which values were read as the event and which as censored."""
    pairs = list(zip(cohort.members, _event_cells(cohort, settings), strict=True))

    def values(has_event: bool) -> str:
        cells = [cell if outcomes[member.patient_id].event == has_event else "" for member, cell in pairs]
        return with_counts(patient_counts(cohort, cells))

    return f"In {settings.event}, the event is {values(True)}. Censored is {values(False)}."


def require_enough(
    cohort: Cohort, outcomes: dict[str, PatientOutcome], settings: OutcomeSettings, horizon_days: float
) -> None:
    """Refuses a cohort with too few patients or events to fit a model, or whose times all end before the horizon."""
    assert settings.time and settings.event
    kept = [outcomes[patient] for patient in {member.patient_id for member in cohort.members}]
    events, longest = sum(each.event for each in kept), max(each.days for each in kept)
    left_out = "".join(f", {count} left out ({reason})" for reason, count in list(cohort.reasons().items())[:3])
    place = cohort.place(settings.event, cohort.members)
    if len(kept) < _MIN_PATIENTS:
        raise InputError(f"{place}: {len(kept)} patients are too few{left_out}; give {_MIN_PATIENTS} or more")
    if events < _MIN_EVENTS:
        cause = f"only {events} events" if events else "no events"
        raise InputError(
            f"{place}: there are {cause} in {len(kept)} patients{left_out}; check --event-value, "
            f"or give a cohort with {_MIN_EVENTS} or more events"
        )
    if longest < horizon_days:
        raise InputError(
            f"{cohort.place(settings.time, cohort.members)}: the longest time is {longest:g} days, which is before "
            f"the horizon of {horizon_days:g} days; check --time-unit, or lower --horizon-years"
        )


def _days(cohort: Cohort, column: str, settings: OutcomeSettings) -> list[float | None]:
    unit, times = settings.unit_of(column), cohort.numbers(column)
    longest = _MAX_YEARS * DAYS_IN["years"] / DAYS_IN[unit]
    for high, problem in (
        (math.inf, "is a negative time; correct it, or empty the cell to leave the patient out"),
        (longest, f"{unit} is longer than a life; correct it, or check --time-unit"),
    ):
        wrong = {m: time for m, time in zip(cohort.members, times, strict=True) if time and not 0 <= time <= high}
        if wrong:
            raise InputError(f"{cohort.place(column, list(wrong))}: {next(iter(wrong.values())):g} {problem}")
    return [None if time is None else time * DAYS_IN[unit] for time in times]


def _with_follow_up(
    cohort: Cohort, events: list[bool | None], event_days: list[float | None], settings: OutcomeSettings
) -> list[float | None]:
    """Gives the members without an event their time from the --follow-up column."""
    assert settings.time and settings.follow_up
    rows = zip(cohort.members, events, event_days, strict=True)
    if wrong := [member for member, event, days in rows if event is False and days]:
        cause = f"{wrong[0].patient_id} has a time to the event, but {settings.event} says there was none"
        raise InputError(f"{cohort.place(settings.time, wrong)}: {cause}; correct one of the two")
    value_by_patient(cohort, settings.time, event_days)  # This refuses a patient with two times.
    follow_up_days = _days(cohort, settings.follow_up, settings)
    return [days if event else last for event, days, last in zip(events, event_days, follow_up_days, strict=True)]


def _named_values(settings: OutcomeSettings) -> list[str]:
    return (settings.event_value or []) + (settings.censored_value or [])


def _event_cells(cohort: Cohort, settings: OutcomeSettings) -> list[str]:
    assert settings.event
    return known_values(cohort, settings.event, _named_values(settings))


def _names_an_event(text: str) -> bool:
    """Whether a text such as "death_5yr" or "progression_free_survival_event" certainly names an event."""
    rest = words_of(text).replace("new tumor", "event").replace("new tumour", "event")
    for phrase in (_ENDPOINT_IN_FULL, _ENDPOINT_ABBREVIATION, _TIME_POINT):
        rest = phrase.sub(" ", rest)
    words = [word for word in rest.split() if not _NEUTRAL_WORD.fullmatch(word)]
    return bool(words) and all(map(_EVENT_WORD.fullmatch, words))


def _certain_event_values(cohort: Cohort, cells: list[str], column: str) -> list[str]:
    """The values that mean an event, if that is certain from the values and the column's name."""
    counts = patient_counts(cohort, cells)

    def matching(*patterns: re.Pattern[str]) -> list[str]:
        return [value for value in counts if any(pattern.fullmatch(value) for pattern in patterns)]

    def ask(values: list[str], cause: str) -> InputError:
        return _value_error(cohort, column, cells, values, f"{cause}; say which means an event with --event-value")

    recognised = matching(_ONE, _ZERO, _YES, _NO, _EVENT_VALUE, _CENSORED_VALUE)
    if unknown := [value for value in counts if value not in recognised]:
        raise ask(unknown, f"{unknown[0]!r} is not a known code")
    if not _names_an_event(column):
        # By convention, 1 is the event in a column such as OS or PFS_status. A "yes" there may mean "survived".
        unclear = (
            matching(_YES, _NO) if _STATUS_COLUMN.fullmatch(words_of(column)) else matching(_ONE, _ZERO, _YES, _NO)
        )
        if unclear:
            raise ask(unclear, "the column's name does not show which value means censored")
    if unclear := [value for value in matching(_EVENT_VALUE) if not _names_an_event(value.removeprefix("1:"))]:
        raise ask(unclear, f"{unclear[0]!r} may mean censored")
    return matching(_ONE, _YES, _EVENT_VALUE)


def _given_event_values(cohort: Cohort, cells: list[str], settings: OutcomeSettings) -> list[str]:
    """The values that --event-value names. It must be clear that all other values mean censored."""
    assert settings.event and settings.event_value
    counts = patient_counts(cohort, cells)

    def matching(named: Sequence[str]) -> list[str]:
        return [value for value in counts if value in named or canonical_value(value) in map(canonical_value, named)]

    if absent := [value for value in settings.event_value if not matching([value])]:
        problem = f"there are no events of the kind {absent[0]!r}; check --event-value"
        raise _value_error(cohort, settings.event, cells, [], problem)
    events, censored = matching(settings.event_value), matching(settings.censored_value or [])
    if both := sorted(set(events) & set(censored)):
        raise InputError(f"{both[0]!r} is both an --event-value and a --censored-value; give it once")
    others = [value for value in counts if value not in events + censored]
    if len(others) > (0 if settings.censored_value else 1) or any(map(is_doubtful, others)):
        rarest = min(others, key=counts.__getitem__)
        remedy = "name each value with --event-value or --censored-value, or leave it out with --where"
        raise _value_error(
            cohort, settings.event, cells, [rarest], f"{rarest!r} may or may not mean censored; {remedy}"
        )
    return events


def _value_error(cohort: Cohort, column: str, cells: list[str], values: list[str], problem: str) -> InputError:
    """An error that points to the rows with these values, and lists all the values of the column."""
    members = [member for member, cell in zip(cohort.members, cells, strict=True) if cell in values]
    listed = with_counts(patient_counts(cohort, cells))
    return InputError(f"{cohort.place(column, members or cohort.members)}: among {listed}, {problem}")
