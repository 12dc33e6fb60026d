"""Training's figures: each step's in metrics.csv, and their means in the terminal and TensorBoard."""

import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

from rich.console import Console

from ..core.atomic_writes import replace_file
from ..training.loop import Metrics

COLUMNS = ("step", "loss", "accuracy", "learning_rate", "seconds", "waiting", "slides", "fetched_mb", "batch_effect")

_LINE_SECONDS = 10.0


class Monitor:
    def __init__(self, folder: Path, console: Console, first: int, steps: int, tiles_a_step: int) -> None:
        """Forgets whatever was recorded after step `first`: those steps are about to be taken again."""
        from torch.utils.tensorboard import SummaryWriter

        path = folder / "metrics.csv"
        rows = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
        kept = [
            row for row in rows if row.endswith("\n") and (step := row.split(",")[0]).isdecimal() and int(step) <= first
        ]
        replace_file(path, "".join([",".join(COLUMNS), "\n", *kept]).encode())
        self._table = path.open("a", buffering=1)
        self._board = SummaryWriter(folder / "tensorboard", purge_step=first + 1, flush_secs=30)
        self._console, self._first, self._steps, self._tiles_a_step = console, first, steps, tiles_a_step
        self._sums, self._shown_at = Counter[str](), time.perf_counter()

    def add(self, step: int, metrics: Metrics) -> None:
        cells = [f"{metrics[name]:.9g}" if name in metrics else "" for name in COLUMNS[1:]]
        self._table.write(",".join([str(step), *cells]) + "\n")
        self._sums.update(metrics | {"steps": 1})
        is_notable = "batch_effect" in metrics or step in (self._first + 1, self._steps)
        if is_notable or time.perf_counter() - self._shown_at >= _LINE_SECONDS:
            self._show(step, metrics)

    def close(self) -> None:
        self._table.close()
        self._board.close()

    def _show(self, step: int, latest: Metrics) -> None:
        sums, self._sums, self._shown_at = self._sums, Counter(), time.perf_counter()
        means = {name: sums[name] / sums["steps"] for name in ("loss", "accuracy", "slides")}
        means["tiles_per_second"] = self._tiles_a_step * sums["steps"] / sums["seconds"]
        means["waiting_share"], means["storage_mb_per_second"] = (
            sums[name] / sums["seconds"] for name in ("waiting", "fetched_mb")
        )
        means |= {name: latest[name] for name in ("learning_rate", "batch_effect") if name in latest}
        for name, value in means.items():
            self._board.add_scalar(name, value, step)
        left = timedelta(seconds=round((self._steps - step) * sums["seconds"] / sums["steps"]))
        parts = [f"step {step:,}/{self._steps:,}", f"loss {means['loss']:.3f}", f"accuracy {means['accuracy']:.1%}"]
        if step > self._first + 1:  # the first step's time is all setting up
            parts += [
                f"{means['tiles_per_second']:,.0f} tiles/s",
                f"waiting {means['waiting_share']:.1%}",
                f"{left} left",
            ]
        if "batch_effect" in means:
            parts.append(f"batch effect {means['batch_effect']:.2f} (chance {latest['batch_effect_by_chance']:.2f})")
        self._console.print("  ".join(parts))
