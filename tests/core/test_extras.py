"""Messages must help a user who has only the wheel, without the source folder and its manual."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tilestream.core.extras import install_command

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev", "rapids"}))
def test_the_command_for_an_extra_names_its_packages(extra):
    def parsed(lines):
        return {(each.name.lower(), each.specifier) for each in map(Requirement, lines)}

    pip, install, *packages = shlex.split(install_command(extra).strip("`"))
    assert (pip, install, parsed(packages)) == ("pip", "install", parsed(EXTRAS[extra]))


def test_no_message_needs_the_source_folder_or_a_package_of_our_name():
    pattern, found = re.compile(r"docs/[\w-]+\.md|install '?(\.|tilestream)\["), []
    for file in (ROOT / "engine").rglob("*.py"):
        if pattern.search(source := file.read_text("utf-8")):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            found += filter(pattern.search, texts)
    assert found == []
