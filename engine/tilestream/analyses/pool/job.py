"""Pools the tile features of each slide into one vector, and the vectors of each patient's slides into their mean."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.progress import track

from ...cohorts.settings import CohortSettings
from ...core.devices import resolve_device
from ...core.errors import InputError, SlideError
from ...core.user_code import code_identity, load_function
from ...encoders.catalogue import NAMED_ENCODERS, NamedEncoder, find_named
from ...encoders.settings import EncoderSettings
from ...encoders.slide_catalogue import SLIDE_ENCODERS, NamedSlideEncoder
from ...runs.exchange.exporters import our_encoder_name
from ...runs.progress import plain_console
from ...runs.results.reader import default_output
from ...runs.results.writer import write_result
from ...runs.run import Run, open_run
from ...runs.signature import UNKNOWN_ENCODER
from ...runs.slide_vectors import MEAN, PoolFunction, Vectors, as_frame, pool_each
from ...runs.stored_vectors import VECTORS, StoredVectors
from ...tiling.settings import RegionSettings
from ..common.run_tiles import UsableSlides
from .result import PoolFacts, PoolResult
from .settings import PoolConfig

# Scanners at one magnification differ in pixel size, and tools that cut by magnification keep that difference.
_TOLERANCE_AT_SAME_PIXELS, _TOLERANCE = 0.2, 0.05


def slide_encoder_for(method: str, run: Run, slide_ids: Sequence[str]) -> NamedSlideEncoder:
    """Return the variant of a slide encoder for this run's features, or raise with the command that makes them."""
    variants, name = SLIDE_ENCODERS[method], our_encoder_name(run.encoder["name"], run.info["settings"])
    used = find_named(EncoderSettings(name))
    variant = next((each for each in variants if used and each.tile_encoder == used.name), None)
    wanted = NAMED_ENCODERS[(variant or variants[0]).tile_encoder]
    if variant:
        fault = _feature_fault(run, wanted) or _tile_fault(run, slide_ids, wanted)
        if not fault:
            return variant
    else:
        fault = f"features of {' or '.join(each.tile_encoder for each in variants)}, but {run.path} has those of {name}"
    out = shlex.quote(f"{run.path.resolve()}-{wanted.name}")
    command = (
        f"tilestream embed SLIDES --out {out} --encoder {wanted.name} --size {wanted.tile_size} --mpp {wanted.mpp:g}"
    )
    naming = ", or name their encoder with `tilestream import --encoder`" if name == UNKNOWN_ENCODER else ""
    raise InputError(f"{method} needs {fault}; run `{command}` and pool that run{naming}")


def _feature_fault(run: Run, wanted: NamedEncoder) -> str:
    """An imported run knows only the width."""
    expected = {"width": wanted.width, "pooling": wanted.pooling, "size": wanted.preprocessing.size}
    for key, value in expected.items():
        if (found := run.encoder.get(key, value)) != value:
            what = "input size" if key == "size" else key
            return f"features of {wanted.name} with the {what} {value}, but {run.path} has {found}"
    return ""


def _tile_fault(run: Run, slide_ids: Sequence[str], wanted: NamedEncoder) -> str:
    microns = wanted.tile_size * wanted.mpp
    tolerance = _TOLERANCE_AT_SAME_PIXELS if run.info["settings"]["size"] == wanted.tile_size else _TOLERANCE
    for slide_id in slide_ids:
        record = run.usable_record(slide_id)
        if abs((found := record["tile_side"] * record["slide_mpp"]) / microns - 1) > tolerance:
            return (
                f"tiles of {microns:.0f} µm ({wanted.tile_size} px at {wanted.mpp:g} µm/px), "
                f"but those of {slide_id} in {run.path} are {found:.0f} µm"
            )
    return ""


def run(config: PoolConfig) -> PoolResult:
    cohort, regions = config.part(CohortSettings), config.part(RegionSettings)
    selected = open_run(config.run).select(**asdict(regions))
    encoder, slides = selected.encoder["name"], UsableSlides(selected, config.table, cohort)
    patients = {slide_id: slides.patient_of(slide_id) for slide_id in slides.slide_ids}
    if config.by_patient and (unknown := [slide_id for slide_id, patient in patients.items() if not patient]):
        raise InputError(f"the patient of {unknown[0]} is unknown; give --table with a column of patient ids")
    method = config.named_method or code_identity(config.method)
    function, origin = _load_method(config, selected, slides.slide_ids)

    out = Path(config.out or default_output(selected.path, "pool"))
    question = {"method": method, "tables": config.table, "by_patient": config.by_patient}
    model = {name: origin.get(name) for name in ("weights_sha256", "revision")}
    with write_result(out, "pool", cohort, regions, runs=[selected], question=question | model) as draft:
        digests = dict(zip(slides.slide_ids, selected.tile_digests(slides.slide_ids), strict=True))
        vectors, tiles, errors = _pool(selected, slides.slide_ids, function)
        draft.used_slides(vectors)
        slide_ids, rows = list(vectors), np.stack(list(vectors.values()))
        by_patient = as_frame(slide_ids, rows).groupby(patients).mean() if config.by_patient else as_frame([], rows[:0])
        stored = StoredVectors(
            method,
            slide_ids,
            rows,
            [digests[each] for each in slide_ids],
            list(by_patient.index),
            by_patient.to_numpy(),
            "@".join(filter(None, model.values())),
            time.time_ns(),
            list(selected.to_leave_out()),
        )
        stored.write(draft.file(VECTORS))

        reasons = slides.left_out | errors
        table = [(each, slides.patient_of(each), tiles.get(each, 0), reasons.get(each, "")) for each in tiles | reasons]
        draft.table("slides.csv", pd.DataFrame(sorted(table), columns=["slide_id", "patient_id", "tiles", "reason"]))
        draft.facts |= PoolFacts(
            method=method,
            tile_encoder=encoder,
            slide_encoder=origin,
            slides=len(slide_ids),
            patients=len(by_patient),
            tiles=sum(tiles.values()),
            width=rows.shape[1],
            failed_slides=slides.failed + len(errors),
            cohort_notes=slides.cohort_notes,
            notes=slides.notes() + _failure_notes(errors),
        )
    return PoolResult(out)


def _load_method(config: PoolConfig, run: Run, slide_ids: list[str]) -> tuple[PoolFunction | None, dict[str, Any]]:
    """Return the pooling function, which is None for the mean, and what is known of a slide encoder's origin."""
    if config.named_method == MEAN:
        return None, {}
    if config.named_method is None:
        return config.method if callable(config.method) else load_function(config.method), {}
    from ...encoders.slide_encoders import load_slide_encoder

    named = slide_encoder_for(config.named_method, run, slide_ids)
    weights = Path(config.weights).expanduser() if config.weights else None
    model = load_slide_encoder(named, weights, config.revision, config.trust_remote_code, resolve_device(config.device))
    return model, model.origin


def _pool(
    run: Run, slide_ids: list[str], function: PoolFunction | None
) -> tuple[dict[str, Vectors], dict[str, int], dict[str, str]]:
    """Return the vectors, the number of tiles behind each, and the reason for each slide that has none."""
    console, vectors, tiles, errors = plain_console(quiet=False), {}, {}, {}
    outcomes = track(
        pool_each(run, slide_ids, function),
        "pooling",
        len(slide_ids),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    for slide_id, outcome in zip(slide_ids, outcomes, strict=True):
        if isinstance(outcome, SlideError):
            errors[slide_id] = str(outcome)
        else:
            vectors[slide_id], tiles[slide_id] = outcome, run.count_tiles(slide_id)
    if not vectors:
        raise InputError(f"no slide could be pooled: {errors[slide_ids[0]]}")
    return vectors, tiles, errors


def _failure_notes(errors: dict[str, str]) -> list[str]:
    return [f"Failed: {len(errors)} of the slides. For example, {next(iter(errors.values()))}."] if errors else []
