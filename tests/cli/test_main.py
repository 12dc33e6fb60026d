import subprocess
import sys

import pytest

from tests.support.command import tilestream
from tilestream.cli.main import app

HEAVY = {"torch", "numpy", "pandas", "numba", "scipy", "matplotlib"}


def test_help_imports_no_heavy_library():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "tilestream", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("name", app.commands)
def test_help_shows_every_option_and_switches_take_no_value(name):
    text = tilestream(name, "--help").out
    for parameter in app.commands[name].params:
        if parameter.param_type_name == "argument":
            assert parameter.name.upper() in text
        else:
            assert f"  {parameter.opts[0]}{'  ' if parameter.is_flag else ' '}" in text


def test_a_bad_value_ends_with_status_2_and_names_the_flag(tmp_path):
    result = tilestream("report", tmp_path, "--masks", -1)
    assert (result.status, result.err) == (2, "error: --masks must be 0 or more, not -1\n")
