"""What became of each patient, read from the tables. Whatever is ambiguous is refused."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...core.errors import InputError
from ..common.label_values import known_values, reasons_for_missing
from .events import named_values, read_events
from .settings import DAYS_IN, OutcomeSettings

FEWEST_PATIENTS, FEWEST_EVENTS = 10, 5

_MOST_YEARS = 120

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Outcome:
    days: float
    event: bool
    stratum: str


def read_outcomes(cohort: Cohort, settings: OutcomeSettings) -> dict[str, Outcome]:
    """By patient. Rows that lack one are excluded from the cohort."""
    assert settings.time and settings.event
    members, events = cohort.members, read_events(cohort, settings)
    days = _days(cohort, settings.time, settings)
    if settings.follow_up:
        if early := [m for m, event, own in zip(members, events, days, strict=True) if event is False and own]:
            cause = f"{early[0].patient_id} has a time to the event, but {settings.event} says there was none"
            raise InputError(f"{cohort.place(settings.time, early)}: {cause}; correct one of the two")
        of_patient(cohort, settings.time, days)
        seen = _days(cohort, settings.follow_up, settings)
        days = [own if event else last for event, own, last in zip(events, days, seen, strict=True)]
    strata = known_values(cohort, settings.strata) if settings.strata else [""] * len(members)

    event_of = of_patient(cohort, settings.event, events)
    days_of = of_patient(cohort, settings.follow_up or settings.time, days)
    stratum_of = of_patient(cohort, settings.strata or "", [each or None for each in strata])
    for kind, remedy in ((True, "check --time"), (False, "give the column of their last contact as --follow-up")):
        group = [member for member in members if event_of.get(member.patient_id) is kind]
        if len(group) > 1 and not any(member.patient_id in days_of for member in group):
            cause = f"no patient {'with' if kind else 'without'} an event has a time"
            raise InputError(f"{cohort.place(settings.time, group)}: {cause}; {remedy}")

    def fault(no_event: str, event: bool | None, days: float | None, no_stratum: str) -> str:
        time = settings.time if event else settings.follow_up or settings.time
        return no_event or (f"no {time}" if days is None else f"{time} is 0" if days == 0 else no_stratum)

    no_event = reasons_for_missing(cohort, settings.event, named_values(settings))
    no_stratum = reasons_for_missing(cohort, settings.strata) if settings.strata else [""] * len(members)
    cohort.exclude(list(map(fault, no_event, events, days, no_stratum)))
    patients = {member.patient_id for member in cohort.members}
    return {each: Outcome(days_of[each], event_of[each], stratum_of.get(each, "")) for each in patients}


def require_enough(cohort: Cohort, outcomes: dict[str, Outcome], settings: OutcomeSettings, horizon: float) -> None:
    """For fitting. `horizon` is in days."""
    assert settings.time and settings.event
    kept = [outcomes[patient] for patient in {member.patient_id for member in cohort.members}]
    events, longest = sum(each.event for each in kept), max(each.days for each in kept)
    left_out = "".join(f", {count} left out ({reason})" for reason, count in list(cohort.reasons().items())[:3])
    place = cohort.place(settings.event, cohort.members)
    if len(kept) < FEWEST_PATIENTS:
        raise InputError(f"{place}: {len(kept)} patients are too few{left_out}; give {FEWEST_PATIENTS} or more")
    if events < FEWEST_EVENTS:
        cause = f"only {events} events" if events else "no events"
        raise InputError(
            f"{place}: there are {cause} in {len(kept)} patients{left_out}; check --event-value, "
            f"or give {FEWEST_EVENTS} or more"
        )
    if longest < horizon:
        raise InputError(
            f"{cohort.place(settings.time, cohort.members)}: the longest time is {longest:g} days, short of the "
            f"horizon of {horizon:g}; check --time-unit, or lower --horizon-years"
        )


def of_patient(cohort: Cohort, column: str, values: Sequence[T | None]) -> dict[str, T]:
    """The one value that each patient's rows give, where they give any."""
    found = defaultdict[str, dict[T, Member]](dict)
    for member, value in zip(cohort.members, values, strict=True):
        if value is not None:
            found[member.patient_id].setdefault(value, member)
    for patient, own in found.items():
        if len(own) > 1:
            raise InputError(
                f"{cohort.place(column, list(own.values()))}: {patient} has two different values; keep one"
            )
    return {patient: next(iter(own)) for patient, own in found.items()}


def _days(cohort: Cohort, column: str, settings: OutcomeSettings) -> list[float | None]:
    unit, times = settings.unit_of(column), cohort.numbers(column)
    most = _MOST_YEARS * DAYS_IN["years"] / DAYS_IN[unit]
    for low, high, fault in (
        (0, math.inf, "is a negative time; correct it, or empty the cell to leave the patient out"),
        (0, most, f"{unit} is longer than a life; correct it, or check --time-unit"),
    ):
        wrong = {m: time for m, time in zip(cohort.members, times, strict=True) if time and not low <= time <= high}
        if wrong:
            raise InputError(f"{cohort.place(column, list(wrong))}: {next(iter(wrong.values())):g} {fault}")
    return [None if time is None else time * DAYS_IN[unit] for time in times]
