"""Settings are frozen dataclasses. Each field with a help text is a keyword, a flag and a key of study files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from .errors import InputError

T = TypeVar("T")

StrPath = str | os.PathLike[str]

_LISTS = (list, Sequence, Iterable)
_NUMBERS = {int: (Integral, "a whole number"), float: (Real, "a number")}
# After a flag, these words are its value and not part of the sentence.
_CHOICES = r"auto|cpu|cuda|openslide|cucim|vahadane|trident|clam|stamp|b?float\d\d|fp8|dinov2|moco|random|small"
# A quoted command and a quoted value are matched first, so that they stay as they are.
_FLAG = re.compile(
    rf"`[^`]*`|(?<!\w)'[^']*'|(?<![\w/.-])--([a-z][a-z-]*[a-z]|k)\b(?: (?:(\d+(?:\.\d+)?)|({_CHOICES}))\b(?![-:]\w))?"
)


def option(default: T, help: str) -> T:
    """A field that the command takes as a flag."""
    return field(default=default, metadata={"help": help})


def comma_separated(default: T, help: str) -> T:
    """An option that takes several names as one text, A,B. Python callers may also pass a list."""
    return field(default=default, metadata={"help": help, "is_comma_separated": True})


def required_option(help: str) -> Any:
    return field(metadata={"help": help})


def argument(help: str, default: Any = MISSING) -> Any:
    """A field that the command takes by position."""
    return field(default=default, metadata={"help": help, "is_positional": True})


def override_default(settings: Any, name: str, default: T) -> T:
    """The same option as in `settings`, with another default."""
    return option(default, next(each.metadata["help"] for each in fields(settings) if each.name == name))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(settings: Any, name: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise InputError(f"{flag(name)} must be {wanted}, not {getattr(settings, name)!r}")


def check_choices(settings: Any) -> None:
    for setting in fields(settings):
        value, choices = getattr(settings, setting.name), _choices(setting.type)
        if choices and not (value is None and setting.default is None):
            require(
                settings, setting.name, set(as_list(value) or [value]) <= set(choices), f"one of {', '.join(choices)}"
            )


def as_list(value: Any) -> list[Any]:
    """The items of an option that takes one value or several. A table and a model are each one value."""
    if value is None:
        return []
    is_single = isinstance(value, str) or callable(value) or hasattr(value, "columns")
    return list(value) if isinstance(value, Iterable) and not is_single else [value]


def flags_as_keywords(text: str) -> str:
    """Rewrite a message for Python callers: --slide-mpp becomes `slide_mpp`, and --folds 3 becomes `folds=3`."""

    def keyword(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        name = found[1].replace("-", "_")
        value = f'"{found[3]}"' if found[3] else found[2]
        return f"`{name}={value}`" if value else f"`{name}`"

    return _FLAG.sub(keyword, text)


@contextmanager
def errors_name_keywords() -> Iterator[None]:
    """Messages are written with flags. The functions that users call turn those into keywords."""
    try:
        yield
    except InputError as error:
        error.args = (flags_as_keywords(str(error)),)
        raise


@dataclass(frozen=True)
class Option:
    """One field of a settings class, as commands and study files need to know it."""

    name: str
    help: str
    default: Any
    """`dataclasses.MISSING` if the option is required."""
    type: type
    """bool, int, float or str: that of one value, as it is typed."""
    choices: tuple[str, ...]
    is_list: bool
    is_path: bool
    is_positional: bool
    is_comma_separated: bool
    group: str
    """The name of the settings class that it comes from."""

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    def checked(self, value: Any) -> Any:
        """The value as jobs take it: a list if it may be repeated, with paths as `Path` and plain numbers."""
        return [self._checked(item) for item in as_list(value)] if self.is_list else self._checked(value)

    def _checked(self, value: Any) -> Any:
        if self.type is bool:
            if value not in (True, False):
                raise InputError(f"{flag(self.name)} must be true or false, not {value!r}")
            return bool(value)
        if self.type in _NUMBERS:
            accepted, wanted = _NUMBERS[self.type]
            is_whole_float = isinstance(value, float) and value.is_integer()
            if isinstance(value, bool) or not (isinstance(value, accepted) or is_whole_float):
                raise InputError(f"{flag(self.name)} must be {wanted}, not {value!r}")
            return self.type(value)
        if isinstance(value, Real):
            value = str(value)
        if isinstance(value, list | tuple) and not self.is_list:
            if not self.is_comma_separated:
                raise InputError(f"{flag(self.name)} takes one value, not {value!r}")
            return ",".join(map(str, value))
        if self.is_path and isinstance(value, str | os.PathLike) and "://" not in os.fspath(value):
            return Path(value)
        return value


def options_of(settings: Any) -> dict[str, Option]:
    options = {}
    for each in fields(settings):
        if "help" not in each.metadata:
            continue
        members = list(_members(each.type))
        origins = [get_origin(member) for member in members]
        groups = (base for base in settings.__bases__ if each.name in getattr(base, "__dataclass_fields__", ()))
        options[each.name] = Option(
            name=each.name,
            help=each.metadata["help"],
            default=each.default,
            type=next((kind for kind in (str, bool, float, int) if kind in members), str),
            choices=_choices(each.type),
            is_list=any(origin in _LISTS for origin in origins),
            is_path=os.PathLike in origins,
            is_positional=each.metadata.get("is_positional", False),
            is_comma_separated=each.metadata.get("is_comma_separated", False),
            group=next(groups, settings).__name__,
        )
    return options


def _members(annotation: Any) -> Iterator[Any]:
    """An annotation, and every type in its unions and lists."""
    yield annotation
    if get_origin(annotation) in (Union, UnionType, *_LISTS):
        for member in get_args(annotation):
            yield from _members(member)


def _choices(annotation: Any) -> tuple[str, ...]:
    literals = [member for member in _members(annotation) if get_origin(member) is Literal]
    return tuple(choice for literal in literals for choice in get_args(literal))
