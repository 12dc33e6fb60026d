"""Turns a command's settings parameters into one flag for each of their options."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any, Optional

import typer

from ..options import flag
from ..tiling.settings import RegionSettings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter named `given` receives the names of the options that were typed."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }
    options = {name: [each for each in fields(group) if "help" in each.metadata] for name, group in groups.items()}

    @wraps(command)
    def from_flags(**values: Any) -> None:
        typed = {
            name: {each.name: value for each in own if (value := values.pop(each.name)) is not None}
            for name, own in options.items()
        }
        if "given" in parameters:
            values["given"] = {name for own in typed.values() for name in own}
        command(**values, **{name: group(**typed[name]) for name, group in groups.items()})

    flags = [
        each.replace(kind=each.KEYWORD_ONLY) for name, each in parameters.items() if name not in (*groups, "given")
    ]
    flags += [_parameter(each, name.capitalize()) for name, own in options.items() for each in own]
    from_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    from_flags.__annotations__ = {each.name: each.annotation for each in flags}
    return from_flags


def _parameter(setting: Field[Any], panel: str) -> inspect.Parameter:
    shown = "" if setting.default is None or setting.default is False else f" Default: {setting.default}."
    panel = "Regions" if setting in fields(RegionSettings) else panel
    option = typer.Option(
        flag(setting.name), help=setting.metadata["help"] + shown, show_default=False, rich_help_panel=panel
    )
    annotation = Annotated[Optional[setting.type], option]  # type: ignore[name-defined]  # noqa: UP045
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
