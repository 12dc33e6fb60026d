"""Results as the terminal shows them."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..cohorts.cohort import Cohort
    from ..cohorts.splits import Design
    from ..jobs.bench.bench import Results
    from ..jobs.pretrain.job import Outcome
    from ..jobs.progress import Summary


def summary_line(summary: Summary, out: Path) -> str:
    counts = ", ".join(f"{summary.statuses[status]} {status}" for status in ("done", "empty", "failed"))
    resumed = f" ({summary.resumed} already in the run)" if summary.resumed else ""
    speed = f"{summary.tiles:,} tiles in {summary.seconds:.1f} s ({summary.tiles / summary.seconds:,.0f} tiles/s)"
    return f"{counts}{resumed}; {speed}; see {out}"


def slide_lines(facts: dict[str, Any]) -> str:
    if facts["error"]:
        return f"{facts['slide_id']}: {facts['error']}"
    base = facts["levels"][0]
    rows = [
        ("format", f"{facts['format']}, {facts['width']:,} x {facts['height']:,} px"),
        (
            "pixels",
            f"{facts['mpp']:.4g} µm, from the {facts['mpp_source']}" if facts["mpp"] else "give --slide-mpp to tile it",
        ),
        ("levels", f"{', '.join(f'{each:g}x' for each in _downsamples(facts))}; {base['tile_width']} px source tiles"),
        ("decoder", f"{facts['decoder']['gpu']} with a GPU, {facts['decoder']['cpu']} without"),
        *(("why", reason) for reason in facts["decoder_reasons"]),
        *(("note", note) for note in facts["notes"]),
    ]
    return "\n".join([facts["slide_id"], *(f"  {name:8} {value}" for name, value in rows)])


def _downsamples(facts: dict[str, Any]) -> list[float]:
    return [round(level["downsample"], 2) for level in facts["levels"]]


def split_lines(cohort: Cohort, design: Design, exclusions: Path) -> str:
    slides = sum(bool(member.slide_id) for member in cohort.members)
    lines = [f"{len(design.classes):,} patients, {slides:,} slides", "split   train     val    test"]
    for number, split in enumerate(design.splits):
        classes = sorted(Counter(design.classes[patient] for patient in split.patients["test"]).items())
        balance = f"   test {design.label}: " + ", ".join(f"{name} {count}" for name, count in classes[:8])
        counts = "".join(f"{len(patients):8,}" for patients in split.patients.values())
        lines.append(f"{number:5}{counts}{balance if design.label else ''}")
    lines += [f"note: {note}" for note in (*cohort.notes, *design.notes)]
    lines += [f"left out {count:,}: {reason}" for reason, count in list(cohort.reasons().items())[:12]]
    return "\n".join([*lines, *([f"each is listed in {exclusions}"] if cohort.exclusions else [])])


def bench_lines(results: Results) -> str:
    lines = [
        f"{results.device}, {results.cores} cores; decoder: {', '.join(results.decoders)}",
        f"slides: {results.slides}, with {results.tiles:,} tiles",
        f"tissue mask and stain fit: {results.plan_seconds:.2f} s a slide",
        f"{'tiles/s':>30}",
        *(f"{stage:20}{rate:10,.0f}" for stage, rate in results.stages.items()),
    ]
    for library, peer in results.peers.items():
        if peer.tiles_per_second:
            ratio = results.stages["tiles"] / peer.tiles_per_second
            lines.append(f"{library:20}{peer.tiles_per_second:10,.0f}   tilestream is {ratio:.1f}x ({peer.how})")
        else:
            lines.append(f"{library:20}{'-':>10}   {peer.how}")
    lines.append(f"bottleneck: {results.bottleneck} (of the stream alone: {results.stream_bottleneck})")
    return "\n".join([*lines, *(f"left out {failure}" for failure in results.failures)])


def pretrain_line(outcome: Outcome, out: Path) -> str:
    failed = f"; {outcome.failed_slides} slides failed, see {out / 'slides.csv'}" if outcome.failed_slides else ""
    if outcome.signal:
        return f"stopped and saved at step {outcome.step:,} of {outcome.steps:,}{failed}; the same command resumes it"
    return f"{outcome.step:,} steps done{failed}; embed with --encoder {out if len(out.parts) > 1 else f'./{out}'}"


def table_lines(rows: list[dict[str, Any]]) -> str:
    widths = {name: max(len(name), *(len(str(row[name])) for row in rows)) for name in rows[0]}
    lines = [{name: name for name in widths}, *rows]
    return "\n".join("  ".join(f"{line[name]!s:{width}}" for name, width in widths.items()).rstrip() for line in lines)
