"""Decides whether a job may add to the run in its output folder. Nothing is written."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..core.atomic_writes import to_json
from ..core.errors import InputError
from ..core.settings import flag
from .probe import same_output
from .run import FORMAT, Run

FOLDERS = ("slides", "masks", "tiles")
_FLAGS = {"scale": "preset"}
# What is known of an encoder may be corrected without changing its features.
_ENCODER_NOTES = ("source", "licence", "trained_on")


class RequestedRun:
    """The settings and the encoder of the run that a job is asked to write."""

    def __init__(self, settings: dict[str, Any], encoder: dict[str, Any] | None) -> None:
        self.info = json.loads(to_json({"format": FORMAT, "settings": settings, "encoder": encoder}))

    def lacks_probe(self, run: Run) -> bool:
        return bool(run.info["encoder"]) and "probe" not in run.encoder and "probe" in (self.info["encoder"] or {})

    def is_new(self, path: Path, redone: Collection[str] | None) -> bool:
        """Whether to start a run here rather than resume one. Raises if neither is safe."""
        if not (path / "run.json").exists():
            if taken := [name for name in (*FOLDERS, "slides.csv") if (path / name).exists()]:
                raise InputError(f"{path} is not a run, but has its own {taken[0]}; choose another --out")
            return True
        existing = Run(path)
        differences = self.differences(existing)
        # Without a probe, the encoder's code may have changed, and that may be why the slides are redone.
        if not differences and (redone is None or not self.lacks_probe(existing)):
            return False
        finished = {record["slide_id"] for record in existing.each_record() if record["status"] == "done"}
        if finished and redone is None:
            raise InputError(f"{path} was made with {differences}; {self._remedy(existing)}")
        if left_out := sorted(finished.difference(redone or ())):
            if not differences:
                return False
            raise InputError(
                f"{path} was made with {differences}, and {len(left_out)} of its slides, such as {left_out[0]}, "
                "are not given; give --redo all of them, or choose another --out"
            )
        return True

    def _remedy(self, run: Run) -> str:
        settings = self.info["settings"]
        if "imported" in settings or "selected_from" in settings:  # `import` and `select` have no --redo.
            return "use the same settings or another --out"
        if flags := self._flags_that_continue(run):
            return f"give {' '.join(flags)} to continue it, or use another --out, or give --redo"
        return "use the same settings or another --out, or give --redo"

    def _flags_that_continue(self, run: Run) -> list[str]:
        """The presets of version 0.3.0 chose other sizes, so the user may never have typed the run's own values."""
        was, now = run.info["encoder"], self.info["encoder"]
        scale = self.info["settings"].get("scale")
        if not (was and now and was["name"] == now["name"]) or scale not in ("trident", "level-0"):
            return []
        if run.info["settings"].get("scale") != scale:
            return []
        flags = []
        if run.info["settings"]["size"] != self.info["settings"]["size"]:
            flags.append(f"--size {run.info['settings']['size']}")
        if was["size"] != now["size"] and not was.get("crop"):
            flags.append(f"--input-size {was['size'] or 0}")
        return flags

    def differences(self, run: Run) -> str:
        """Describe how the run's settings and encoder differ from this job's, or return "" if they do not."""
        was, now = run.info["encoder"] or {"name": "none"}, self.info["encoder"] or {"name": "none"}
        found = [
            f"{flag(_FLAGS.get(name, name))} {_shown(run.info['settings'].get(name))} (now {_shown(value)})"
            for name, value in self.info["settings"].items()
            if run.info["settings"].get(name) != value
        ]
        if was["name"] != now["name"]:
            return ", ".join([*found, f"--encoder {was['name']} (now {now['name']})"])
        found += [
            f"encoder {name} {_shown(was.get(name))} (now {_shown(now[name])})"
            for name in now
            if was.get(name) != now[name] and name not in (*_ENCODER_NOTES, "probe")
        ]
        if not found and not same_output(was.get("probe"), now.get("probe")):
            return "an encoder that gave other features for the same image (its code has changed)"
        return ", ".join(found)


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"{text[:36]}..."
