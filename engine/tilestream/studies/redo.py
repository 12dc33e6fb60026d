"""Makes the commands that resume their work start it afresh, for `study --redo`."""

from itertools import count
from pathlib import Path

# Every other command does all of its work each time. `pretrain` has no such flag, and its files are set aside.
_FLAGS = {"embed": "--redo", "tile": "--redo", "translate": "--restart"}


def redo_arguments(arguments: list[str]) -> list[str]:
    command, *rest = arguments
    flag = _FLAGS.get(command)
    return [command, flag, *rest] if flag and flag not in rest else arguments


def set_aside_pretraining(out: Path) -> Path | None:
    """Moves a pretraining job's own files into a new folder inside `out`, and returns that folder."""
    from ..pretraining.folder import OWN_FILES, STATE, lock_folder

    if not any((out / name).is_file() for name in (STATE, "encoder.json")):
        return None
    with lock_folder(out):
        kept = next(folder for number in count(1) if not (folder := out / f"earlier-{number}").exists())
        kept.mkdir()
        # The state goes last. Until it has gone, an interrupted move leaves a job that can be resumed.
        for name in (*OWN_FILES, STATE):
            if (out / name).exists():
                (out / name).rename(kept / name)
    return kept
