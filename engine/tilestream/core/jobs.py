"""Jobs: functions whose keywords are the fields of a dataclass. Commands and study steps are made from them."""

import inspect
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cached_property, wraps
from typing import Any, ClassVar, ParamSpec, Protocol, TypeVar

from .errors import InputError
from .settings import Option, check_choices, errors_name_keywords, flag, flags_as_keywords, options_of

Settings = TypeVar("Settings")


class JobConfig:
    """All the inputs of one job. A subclass lists this class first, and then the groups of settings that it takes."""

    given: frozenset[str]
    """The names that the caller passed, as opposed to those left at their defaults."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The analyses whose results the job finds in its run without being told. A study runs it again after them."""

    def __post_init__(self) -> None:
        check_choices(self)
        for group in type(self).__bases__[1:]:
            self.part(group)  # Each group validates itself.

    def validate(self) -> None:
        """Raise `InputError` for options that contradict each other. It must not read any file."""

    def part(self, group: type[Settings]) -> Settings:
        """One group of settings as an object of its own."""
        return group(**{field.name: getattr(self, field.name) for field in fields(group)})  # type: ignore[arg-type]

    def refuse(self, reason: str, *unused: str | type, allow: Collection[str] = ()) -> None:
        """Raise `InputError` if the caller passed any of these options, or any option of these groups."""
        for each in unused:
            for name in [each] if isinstance(each, str) else [field.name for field in fields(each)]:
                if name in self.given and name not in allow:
                    raise InputError(f"{reason}; leave out {flag(name)}")


class JobResult(Protocol):
    """What every job returns."""

    def summary(self) -> str:
        """The text that the command prints at the end."""

    @property
    def failure(self) -> str:
        """A sentence if part of the work failed, and otherwise "". The command then ends with status 1."""


@dataclass(frozen=True)
class Job:
    function: Callable[[Any], JobResult]
    config_class: Any
    name: str
    """The name of its command, and of its steps in study files."""

    @cached_property
    def options(self) -> dict[str, Option]:
        return options_of(self.config_class)

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    def configure(self, *arguments: Any, **keywords: Any) -> Any:
        """Check the arguments and return them as the job's config. Nothing is read or written."""
        known = [field.name for field in fields(self.config_class)]
        if unknown := sorted(keywords.keys() - known):
            # The closest spelling of `tile_size` is `input_size`, but `size` is meant.
            last_word = [name for name in known if unknown[0].endswith(f"_{name}")]
            nearest, *_ = last_word or get_close_matches(unknown[0], known, 1, cutoff=0) or ["nothing"]
            raise InputError(f"{self.name} has no option {unknown[0]!r}; did you mean {nearest!r}?")
        values = inspect.signature(self.config_class).bind(*arguments, **keywords).arguments
        values = {name: value for name, value in values.items() if value is not None}
        values |= {name: self.options[name].checked(values[name]) for name in values.keys() & self.options}
        config = self.config_class(**values)
        object.__setattr__(config, "given", frozenset(values))
        config.validate()
        return config

    def run_and_print(self, keywords: dict[str, Any]) -> bool:
        """Run the job, print its summary, and return whether part of the work failed."""
        result = self.function(self.configure(**keywords))
        if summary := result.summary():
            print(summary)
        return bool(result.failure)


Keywords = ParamSpec("Keywords")
Config = TypeVar("Config", bound=JobConfig)
Returned = TypeVar("Returned", bound=JobResult)


def job(
    config_class: Callable[Keywords, Config], name: str = ""
) -> Callable[[Callable[[Config], Returned]], Callable[Keywords, Returned]]:
    """Turn a function of one config into a function of that config's fields, for users to call."""

    def decorate(function: Callable[[Config], Returned]) -> Callable[Keywords, Returned]:
        own = Job(function, config_class, name or function.__name__)

        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            with errors_name_keywords():
                result = function(own.configure(*arguments, **keywords))
            if result.failure:
                warnings.warn(result.failure, stacklevel=2)
            return result

        signature = inspect.signature(config_class)
        returned = function.__annotations__["return"]
        vars(call).update(job=own, __signature__=signature.replace(return_annotation=returned))
        call.__doc__ = _docstring(own, signature.parameters)
        return call

    return decorate


def jobs_among(*objects: object) -> dict[str, Job]:
    """The jobs behind those objects that `job` made, by name and in order."""
    found = (getattr(each, "job", None) for each in objects)
    return {each.name: each for each in found if isinstance(each, Job)}


def _docstring(own: Job, names: Collection[str]) -> str:
    lines = [f"    {name}: {own.options[name].help}" for name in names if name in own.options]
    return flags_as_keywords("\n".join([own.description, "", "Args:", *lines]))
