import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilestream as ts
from tilestream.cli.main import app
from tilestream.core.arrays import all_finite
from tilestream.core.jobs import JobConfig, job
from tilestream.core.settings import StrPath, argument, comma_separated, flags_as_keywords, option, require


@dataclass(frozen=True)
class CountConfig(JobConfig):
    files: StrPath | Sequence[StrPath] = argument("The files.")
    _: KW_ONLY
    min_size: int = option(1, "Skip smaller files, unless --everything is given.")
    everything: bool = option(False, "Skip nothing.")
    kinds: str | None = comma_separated(None, "Only these, as A,B.")
    title: str = option("", "A title.")

    def validate(self):
        require(self, "min_size", self.min_size > 0, "positive")


@job(CountConfig)
def count(config) -> SimpleNamespace:
    """Count files."""
    return SimpleNamespace(config=config, failure="one failed" if config.everything else "")


def test_arguments_arrive_as_lists_paths_and_plain_numbers():
    config = count("a.txt", min_size=np.int64(3)).config
    assert (config.files, config.min_size, config.given) == ([Path("a.txt")], 3, {"files", "min_size"})
    assert type(config.min_size) is int
    assert count("a.txt", kinds=["b", "a"]).config.kinds == "b,a"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_size": 0}, "`min_size` must be positive, not 0"),
        ({"min_size": 1.5}, "`min_size` must be a whole number, not 1.5"),
        ({"everything": "no"}, "`everything` must be true or false, not 'no'"),
        ({"title": ["a"]}, "`title` takes one value, not ['a']"),
        ({"minsize": 2}, "count has no option 'minsize'; did you mean 'min_size'?"),
    ],
)
def test_errors_name_keywords(keywords, message):
    with pytest.raises(ts.InputError) as error:
        count("a.txt", **keywords)
    assert str(error.value) == message


def test_commands_paths_and_quoted_values_in_a_message_stay_as_they_are():
    text = "a--b/--out and '--out' need `tilestream embed --redo`"
    assert flags_as_keywords(f"{text}, or --folds 3") == f"{text}, or `folds=3`"
    assert flags_as_keywords("use --device cpu with --out too") == 'use `device="cpu"` with `out` too'


def test_a_partial_failure_is_a_warning():
    with pytest.warns(UserWarning, match="one failed"):
        count("a.txt", everything=True)


@pytest.mark.parametrize("name", sorted(app.commands.keys() - {"demo", "encoders"}))
def test_every_command_is_a_function_that_shows_its_keywords(name):
    function = getattr(ts, "import_features" if name == "import" else name)
    for parameter in app.commands[name].params:
        if parameter.name != "as_json":
            assert parameter.name in inspect.signature(function).parameters
            assert f"    {parameter.name}: " in function.__doc__


def test_all_finite_agrees_with_numpy_on_every_float16():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    is_finite = np.isfinite(values)
    assert all_finite(values[is_finite])
    assert not any(all_finite(np.array([1, value, -1], np.float16)) for value in values[~is_finite])


def test_an_option_with_a_needless_prefix_is_recognised():
    with pytest.raises(ts.InputError, match="did you mean 'size'"):
        ts.embed("slides", out="run", tile_size=224)
