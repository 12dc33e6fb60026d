"""What the values of a label column mean, for every analysis that reads classes, groups or events."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...core.errors import InputError

_MOST_LISTED = 12

_UNKNOWN = re.compile(
    r"unk|unkn|(.* )?unknown|missing|pending|tbd|no (data|result|information|info)|n a|data not available"
    r"|un(tested|determined|specified|available|evaluable|assessed|recorded)"
    r"|(not|cannot be|can not be) (known|available|applicable|tested|done|performed|assessed|assessable|evaluated"
    r"|evaluable|determined|specified|stated|recorded|reported|documented|examined|collected|provided)"
)
_DOUBTFUL = re.compile(
    r"indetermin(ate|ed)|equivocal|inconclusive|uncertain|unclear|ambiguous|discordant|invalid|insufficient|failed"
    r"|unclassified|unclassifiable|n ?d|[ptnmg]?[tnmg]?x"
)
_MISSING_CODES = {9.0, 99.0, 999.0, 9999.0, -1.0, -9.0, -99.0, -999.0}

_NEGATION = re.compile(r"(^| )(non|(not|no|never|without|free)( |$))")
_NEGATIVE = re.compile(
    r"(^| )(neg|negative|false|absent|low|normal|benign|healthy|control|wt|wild ?type|wild|mss|stable|pmmr|mmrp"
    r"|proficient|intact|retained|un(methylated|mutated|altered|amplified))( |$)"
)
_POSITIVE = re.compile(
    r"(^| )(pos|positive|yes|true|present|high|mut|mutant|mutated|mutation|altered|amplified|methylated|tumou?ral"
    r"|tumou?r|cancer|cancerous|malignant|metasta\w+|abnormal|diseased?|case|msi|msih|dmmr|mmrd"
    r"|deficient|detected|recur\w+|relapsed?)( |$)"
)
# Studies call either side of these pairs positive.
_TWO_SIDED = re.compile(
    r"(^| )(dead|deceased|died|alive|living|surviv\w+|good|poor|bad|sensitive|resistant|respon\w+|progress\w+"
    r"|(un)?favou?rable|short|long|early|late)( |$)"
)


def words_of(text: str) -> str:
    """The text in lower case, with one space between words. "VitalStatus" and "vital_status" give the same."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).casefold()))


def is_unknown(value: str) -> bool:
    """Whether a value such as "Unknown" or "not tested" says that there is no value."""
    return set(value) == {"?"} or _UNKNOWN.fullmatch(words_of(value)) is not None


def is_doubtful(value: str) -> bool:
    """Whether a value such as "Equivocal" could be either a class or a missing result."""
    return _DOUBTFUL.fullmatch(words_of(value)) is not None


def known_values(cohort: Cohort, column: str, named: Iterable[str] = ()) -> list[str]:
    """Each member's value, or "" where it is missing or unknown. Values that the user `named` always count."""
    cells, kept = cohort.text(column), set(map(canonical_value, named))
    unknown = {cell for cell in set(cells) if is_unknown(cell) and canonical_value(cell) not in kept}
    return ["" if cell in unknown else cell for cell in cells]


def reasons_for_missing(cohort: Cohort, column: str, named: Iterable[str] = ()) -> list[str]:
    """For `Cohort.exclude`: why each member has no value, or "" if it has one."""
    pairs = zip(cohort.text(column), known_values(cohort, column, named), strict=True)
    return ["" if value else f"{column} is {cell}" if cell else f"no {column}" for cell, value in pairs]


def patient_counts(cohort: Cohort, values: Sequence[str]) -> Counter[str]:
    """How many patients have each value that is not empty."""
    pairs = {(value, member.patient_id) for member, value in zip(cohort.members, values, strict=True) if value}
    return Counter(value for value, _ in sorted(pairs))


def with_counts(counts: Mapping[str, int], unit: str = "patient") -> str:
    """For example "'MSI' (12 patients), 'MSS' (1 patient)"."""
    items = [f"{name!r} ({count:,} {unit}{'s' * (count != 1)})" for name, count in counts.items()]
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {rest} more" * (rest > 0) or "no values"


def doubtful_values(values: Collection[str]) -> list[str]:
    """The values that may stand for a missing result: words such as "Equivocal", and codes such as 99."""
    numbers = {number for value in values if isinstance(number := canonical_value(value), float)}
    # Gleason 9 is a grade, because it stands next to other grades. The 9 in 0, 1, 9 is a code.
    codes = {code for code in numbers & _MISSING_CODES if code < 0 or numbers.isdisjoint({code - 1, code - 2})}
    if len(values) < 3:
        codes = set()
    return [value for value in values if is_doubtful(value) or canonical_value(value) in codes]


def polarity(value: str) -> int:
    """1 for a value that means a finding, such as "MSI" or "cancer", -1 for its absence, and 0 for any other."""
    words = words_of(value)
    if value.endswith(("+", "(+)")) or canonical_value(value) == 1 or words == "y":
        return 1
    if (
        value.endswith(("-", "\N{MINUS SIGN}", "(-)"))
        or canonical_value(value) in (0, -1)
        or words in ("n", "none", "msi l")
    ):
        return -1
    if _NEGATION.search(words):
        # "Not normal" is a finding.
        return 1 if _NEGATIVE.search(_NEGATION.sub(" ", words)) else -1
    return -1 if _NEGATIVE.search(words) else 1 if _POSITIVE.search(words) else 0


def positive_class(classes: Collection[str]) -> str | None:
    """Of two classes, the one whose name shows that it is the positive one."""
    # Tables that code with 1 and 2 use either for yes.
    are_codes = all(isinstance(number, float) and number > 0 for number in map(canonical_value, classes))
    if len(classes) != 2 or len(set(map(polarity, classes))) == 1 or are_codes:
        return None
    return max(classes, key=polarity)


def require_clear_classes(column: str, counts: Mapping[str, int]) -> None:
    """Asks for --class-names if a value may not be a class, or if the positive class could be either of two."""
    has = f"{column} has {with_counts(counts)}"
    if doubtful := doubtful_values(counts):
        raise InputError(
            f"{has}, and {doubtful[0]!r} may be a class or a missing result; leave it out with "
            f"--where '{column}!={doubtful[0]}', or keep it by listing every class with --class-names"
        )
    has_sides = any(polarity(name) or _TWO_SIDED.search(words_of(name)) for name in counts)
    if len(counts) == 2 and has_sides and not positive_class(counts):
        raise InputError(f"{has}, and either could be the positive class; give --class-names NEGATIVE,POSITIVE")
