"""Tells the user how to install an optional feature."""

import shlex
from importlib.metadata import requires


def install_command(extra: str) -> str:
    """The command that adds an extra, in backticks.

    It names the extra's own packages. The user may have no source folder, and pip could take the name `tilestream`
    for another project's package.
    """
    requirements = (line.partition(";") for line in requires("tilestream") or [])
    packages = [package.strip() for package, _, marker in requirements if f"extra == '{extra}'" in marker]
    return f"`pip install {shlex.join(packages)}`"
