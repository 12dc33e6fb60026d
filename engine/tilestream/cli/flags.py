"""Turns a command's settings parameters into one flag for each of their fields."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from ..options import flag


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }

    @wraps(command)
    def from_flags(**values: Any) -> None:
        settings = {
            name: group(**{each.name: values.pop(each.name) for each in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **settings)

    flags = [each.replace(kind=each.KEYWORD_ONLY) for name, each in parameters.items() if name not in groups]
    flags += [_parameter(each, name.capitalize()) for name, group in groups.items() for each in fields(group)]
    from_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    from_flags.__annotations__ = {each.name: each.annotation for each in flags}
    return from_flags


def _parameter(setting: Field[Any], panel: str) -> inspect.Parameter:
    option = typer.Option(flag(setting.name), help=setting.metadata["help"], rich_help_panel=panel)
    annotation = Annotated[setting.type, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=annotation
    )
