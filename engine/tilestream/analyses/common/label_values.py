"""Interprets the values of a label column, for every analysis that reads classes, groups or events."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...core.errors import InputError

_MOST_LISTED = 12

# All patterns are matched against the output of `words_of`.
_NO_RESULT = (
    r"unk|unkn|unknown|missing|pending|awaited|awaiting results?|tbd|n a|qns|quantity not sufficient"
    r"|no (data|results?|information|info|record|sample|specimen|tissue|material|test)"
    r"|insufficient (sample|specimen|tissue|material|dna|rna|data|quantity)|(test|assay|qc) fail(ed|ure)|failed qc"
    r"|un(tested|determined|specified|available|evaluable|evaluated|assessed|assessable|recorded|reported)"
    r"|(not|not yet|cannot be|can not be|could not be) ?(known|available|applicable|tested|done|performed|assessed"
    r"|assessable|evaluated|evaluable|determined|specified|stated|recorded|reported|documented|examined|collected"
    r"|provided|analy[sz]ed|measured|sequenced|scored|ordered|requested)"
)
_UNCLEAR_RESULT = (
    r"indetermin(ate|ed|able)|equivocal|inconclusive|uncertain|unclear|ambiguous|discordant|invalid|insufficient"
    r"|inadequate|unsatisfactory|non ?diagnostic|un(interpretable|classified|classifiable)"
    r"|not (interpretable|classified|classifiable|sure)"
)
# Up to two words may say what is unknown, as in "p16 status unknown", unless they are a result themselves.
_UNKNOWN = re.compile(
    rf"((?!(pos|positive|neg|negative|yes|no|other) )\w+ ){{0,2}}({_NO_RESULT})"
    rf"( ({_NO_RESULT}|yet|available|status|results?|value|for \w+|(due to|because) .*))*"
)
_DOUBTFUL = re.compile(rf"\b({_NO_RESULT}|{_UNCLEAR_RESULT})\b|^(fail|failed|error|n ?[det]|[ptnmg]?[tnmg]?x)$")
_BETWEEN_ALTERNATIVES = re.compile(r"(?i)(?<!\bn)/|[,;:|()]| - | or ")
_MISSING_CODES = {9.0, 99.0, 999.0, 9999.0, -1.0, -9.0, -99.0, -999.0}

# A status is often joined to a gene's name, as in "IDHmut" and "wtIDH".
_JOINED_STATUS = re.compile(
    r"(?<=\w)(?=(?i:(?<!non)(?<!un)(mut|mutant|mutated)|wt|wildtype|pos|positive|neg|negative)\b)"
    r"|(?<=[A-Z\d])(?=(high|hi|low|lo|amp|del|abn|meth|unmeth|wild)\b)|(?<=\bwt)(?=[A-Z])|(?<=\bmut)(?=[A-Z])"
)
_NEGATION = re.compile(r"\b(non|(not|no|never|without|free)\b ?)")
_NEGATIVE = re.compile(
    r"\b(neg|negati\w+|false|absent|lo|low|zero|normal|benign|healthy|control|wt|wild ?type?|wild|mss|stable|pmmr|mmrp"
    r"|hrp|proficient|intact|retained|un(meth|methylated|mutated|altered|amplified|detected))\b"
)
_POSITIVE = re.compile(
    r"\b(pos|positi\w+|yes|true|present\w*|hi|high\w*|mut\w*|altered|amp|amplified|meth|methylated|tumo\w+"
    r"|cancer|cancerous|malignant|metasta\w+|abn|abnormal|diseased?|case|msi|msih|dmmr|mmrd|hrd|tnbc"
    r"|(co)?del(eted|etion)?|fusion|rearranged|deficient|detected|recur\w+|relapsed?)\b"
)
# These words decide only against their opposite. "HER2-low" is the finding beside "HER2-0", but not beside "HER2-high".
_RELATIVE = re.compile(r"\b(lo|low|stable|cancer|disease|case)\b")
_THE_REST = re.compile(r"(all |any |the )?(others?( \w+)?|rest|remainder|remaining)")
# Studies treat either side of these pairs as positive.
_TWO_SIDED = re.compile(
    r"\b(dead|deceased|died|alive|living|surviv\w+|good|poor|bad|sensitive|resistant|respon\w+|progress\w+"
    r"|(un)?favou?rable|short|long|early|late)\b"
)
# High and low, deficient and proficient, positive and negative, and so on.
_OPPOSITE_INITIALS = [set(pair) for pair in ("hl", "dp", "pn", "rs", "mu", "mw", "yn", "tn", "tf")]


def words_of(text: str) -> str:
    """The text in lower case, with one space between words. "VitalStatus" and "vital_status" give the same."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).casefold()))


def is_unknown(value: str) -> bool:
    """Whether a value such as "QNS" or "Unknown/Not reported" says that there is no result."""
    if re.fullmatch(r"\?+|\.+", value):
        return True
    parts = list(filter(None, map(words_of, _BETWEEN_ALTERNATIVES.split(value))))
    return any(map(_UNKNOWN.fullmatch, parts)) and all(map(_DOUBTFUL.search, parts))


def is_doubtful(value: str) -> bool:
    """Whether a value such as "Equivocal" or "No/Unknown" could be either a class or a missing result."""
    return _DOUBTFUL.search(words_of(value)) is not None and not is_unknown(value)


def known_values(cohort: Cohort, column: str, named: Iterable[str] = ()) -> list[str]:
    """Each member's value, or "" where it is missing or unknown. Values that the user `named` always count."""
    cells, kept = cohort.text(column), set(map(canonical_value, named))
    unknown = {cell for cell in set(cells) if is_unknown(cell) and canonical_value(cell) not in kept}
    return ["" if cell in unknown else cell for cell in cells]


def reasons_for_missing(cohort: Cohort, column: str, named: Iterable[str] = ()) -> list[str]:
    """For `Cohort.exclude`: why each member has no value, or "" if it has one."""
    reasons = []
    for cell, value in zip(cohort.text(column), known_values(cohort, column, named), strict=True):
        reason = f"{column} is {cell}" if cell else f"no {column}"
        reasons.append("" if value else reason)
    return reasons


def patient_counts(cohort: Cohort, values: Sequence[str]) -> Counter[str]:
    """How many patients have each value that is not empty."""
    pairs = {(value, member.patient_id) for member, value in zip(cohort.members, values, strict=True) if value}
    return Counter(value for value, _ in sorted(pairs))


def with_counts(counts: Mapping[str, int], unit: str = "patient") -> str:
    """For example "'MSI' (12 patients), 'MSS' (1 patient)"."""
    items = [f"{name!r} ({count:,} {unit if count == 1 else unit + 's'})" for name, count in counts.items()]
    text = ", ".join(items[:_MOST_LISTED]) or "no values"
    return f"{text} and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else text


def parse_class_names(text: str | None) -> list[str] | None:
    """The classes that --class-names lists, or None if it was not given."""
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if len(names) < 2 or not all(names) or len(set(map(_class_key, names))) < len(names):
        raise InputError(f"--class-names must be two or more different names, such as negative,positive, not {text!r}")
    return names


def read_classes(cohort: Cohort, column: str, classes: list[str] | None) -> tuple[list[str], list[str]]:
    """Returns each member's class ("" if it has none), and the classes in order.

    Unless the `classes` are given, they are the column's values, and a value that may be a missing result is an error.
    """
    values = known_values(cohort, column, classes or ())
    counts = patient_counts(cohort, values)
    if not classes:
        _refuse_doubtful_values(column, counts)
        positive = positive_class(counts)
        classes = sorted(
            counts, key=lambda name: (name == positive, isinstance(_class_key(name), str), _class_key(name))
        )
    names = {_class_key(name): name for name in classes}
    if unlisted := [value for value in counts if _class_key(value) not in names]:
        raise InputError(
            f"{column} has {unlisted[0]!r}, which is not among the classes {', '.join(classes)} "
            f"(it has {with_counts(counts)}); leave it out with --where, or correct the table or --class-names"
        )
    labels = [names.get(_class_key(value), "") for value in values]
    _require_one_label_per_patient(cohort, labels)
    return labels, classes


def polarity(value: str) -> int:
    """1 for a value that means a finding, such as "MSI" or "cancer", -1 for its absence, and 0 for any other."""
    words = _status_words(value)
    if value.endswith(("+", "(+)")) or canonical_value(value) == 1 or words == "y":
        return 1
    if value.endswith(("-", "\N{MINUS SIGN}", "(-)")) or canonical_value(value) in (0, -1):
        return -1
    if words in ("n", "none"):
        return -1
    if _NEGATION.search(words):
        # "Not normal" is a finding.
        return 1 if _NEGATIVE.search(_NEGATION.sub(" ", words)) else -1
    if _NEGATIVE.search(words):
        return -1
    return 1 if _POSITIVE.search(words) else 0


def positive_class(classes: Collection[str]) -> str | None:
    """The positive one of two classes, if their names leave no doubt about it."""
    # Tables that code with 1 and 2 use either for yes.
    are_codes = all(isinstance(number, float) and number > 0 for number in map(canonical_value, classes))
    if len(classes) != 2 or are_codes:
        return None
    named = [name for name in classes if not _THE_REST.fullmatch(words_of(name))]
    if len(named) == 1:
        return named[0] if polarity(named[0]) >= 0 else None
    negative, positive = sorted(classes, key=polarity)
    telling = [name for name in classes if polarity(name)]
    if polarity(negative) == polarity(positive) or (len(telling) == 1 and _is_relative(telling[0])):
        return None
    return positive


def require_known_positive_class(column: str, counts: Mapping[str, int]) -> None:
    """Asks for --class-names if one of two classes seems to be a finding, and it is not certain which."""
    if len(counts) != 2 or positive_class(counts):
        return
    if any(polarity(name) or _TWO_SIDED.search(words_of(name)) for name in counts) or _look_opposite(*counts):
        raise InputError(
            f"{column} has {with_counts(counts)}, and either could be the positive class; "
            "give --class-names NEGATIVE,POSITIVE"
        )


def _status_words(value: str) -> str:
    words = words_of(_JOINED_STATUS.sub(" ", value.replace("_", " ")))
    # "Triple negative" names a subtype, and so is a finding.
    words = re.sub(r"triple neg(ative)?\b", "tnbc", words)
    words = re.sub(r"\b(msi|tmb|cimp) h$", r"\1 high", words)
    return re.sub(r"\b(msi|tmb|cimp) l$", r"\1 low", words)


def _is_relative(name: str) -> bool:
    words = _status_words(name)
    return bool(_RELATIVE.search(words)) and not polarity(_RELATIVE.sub("", words).strip())


def _look_opposite(first: str, second: str) -> bool:
    """Whether two names differ as "HSIL" and "LSIL" do, or one extends the other, as "NR" does "R"."""
    shorter, longer = sorted((words_of(name).replace(" ", "") for name in (first, second)), key=len)
    if len(shorter) == len(longer):
        differences = [{one, other} for one, other in zip(shorter, longer, strict=True) if one != other]
        return len(differences) == 1 and differences[0] in _OPPOSITE_INITIALS
    return not longer.isdecimal() and shorter in (longer[: len(shorter)], longer[-len(shorter) :])


def _refuse_doubtful_values(column: str, counts: Mapping[str, int]) -> None:
    numbers = {number for value in counts if isinstance(number := canonical_value(value), float)}
    # Gleason 9 is a grade, because it stands next to other grades. The 9 in 0, 1, 9 is a code for a missing result.
    codes = {code for code in numbers & _MISSING_CODES if code < 0 or numbers.isdisjoint({code - 1, code - 2})}
    for value in counts:
        if is_doubtful(value) or (len(counts) > 2 and canonical_value(value) in codes):
            raise InputError(
                f"{column} has {with_counts(counts)}, and {value!r} may be a class or a missing result; leave it out "
                f"with --where '{column}!={value}', or keep it by listing every class with --class-names"
            )


def _require_one_label_per_patient(cohort: Cohort, labels: Sequence[str]) -> None:
    first_seen: dict[str, tuple[str, str]] = {}
    for member, label in zip(cohort.members, labels, strict=True):
        if not label:
            continue
        first_label, first_slide = first_seen.setdefault(member.patient_id, (label, member.slide_id))
        if label != first_label:
            raise InputError(
                f"patient {member.patient_id} has two labels, {first_label} on {first_slide} and {label} on "
                f"{member.slide_id}; correct the table, or give --where 'patient_id!={member.patient_id}'"
            )


def _class_key(name: str) -> str | float:
    """Equal for two spellings of one class. A dash that the table's reader has kept is a class too."""
    return name if canonical_value(name) == "" else canonical_value(name)
