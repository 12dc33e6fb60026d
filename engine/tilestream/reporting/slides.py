"""The first section: what became of each slide, which ones are flagged, their masks and their stain."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..analyses.common.blocks import (
    Block,
    Caution,
    Collapsed,
    Heading,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    Tile,
    Tiles,
    collapsed,
)
from ..analyses.common.figures import shown_tile_size
from ..core.errors import SlideError
from ..core.notation import counted, format_range
from ..runs.flags import summarise_flags
from ..runs.pixels import RunPixels, background_colour_of
from ..runs.run import Record, Run
from ..stain.vahadane import Vahadane

_OPEN_MASKS, _MASK_WIDTH, _MASK_PIXELS = 5, 200, 1000
# The collapsed masks share this many pixels, which is about 7 MB. A flagged slide's mask has longer sides.
_PIXELS_OF_ALL_MASKS, _FLAGGED_ZOOM = 32_000_000, 2
_MOST_SLIDES_TO_CHECK, _MOST_SLIDES = 1000, 5000
_STAINED_SLIDES, _STAIN_FIT_TILES, _STAINED_TILES = 6, 24, 4
_LARGEST_MPP_RATIO = 1.2
_COLUMNS = {"Slide": "slide_id", "Status": "status", "Tiles": "tiles", "Tissue, mm²": "tissue_mm2"}
_COLUMNS |= {"Scan, µm/px": "slide_mpp", "Decoder": "decoder", "Notes": "notes"}
_QUALITY = {"Blurred fraction": "blurred_fraction", "Folded fraction": "folded_fraction"}
_QUALITY |= {"Fraction left out": "left_out_fraction", "Stain strength": "stain_strength"}


def section(pixels: RunPixels, most_masks: int) -> Section:
    run, records = pixels.run, pixels.run.records()
    for record in records:
        if record["status"] == "done" and not run.is_whole(record):
            record |= {"status": "failed", "reason": "its files in the run are incomplete; embed it again", "tiles": 0}
    done = {record["slide_id"]: record for record in records if record["status"] == "done"}
    unusable = {record["slide_id"]: [record["reason"]] for record in records if record["status"] != "done"}
    flagged = {slide_id: flags for slide_id, flags in run.flags().items() if slide_id in done}
    status = {each["slide_id"]: each["status"] for each in records}
    rejected = {slide_id: comment for slide_id, comment in run.rejected().items() if slide_id in status}
    decisions = {slide_id: each.status for slide_id, each in run.decisions().items() if slide_id in status}

    counts, tiles = Counter(status.values()), sum(each["tiles"] for each in records)
    numbers = {name: counts[name] for name in ("done", "empty", "failed")}
    numbers |= {"flagged": len(flagged), "rejected": len(rejected), "tiles": tiles}
    figures = [(f"{number:,}", name) for name, number in numbers.items()]
    unjudged = [flags for slide_id, flags in flagged.items() if slide_id not in decisions]
    blocks: list[Block] = [Headline(figures), *_warnings(counts, unjudged, len(rejected))]
    to_check = unusable | flagged
    if to_check:
        rows = [(name, status[name], "; ".join(why), decisions.get(name)) for name, why in to_check.items()]
        caption = "Slides to look at. The run's slides.csv lists all of them."
        blocks.append(TableBlock(("Slide", "Status", "Why", "Decision"), rows, caption, _MOST_SLIDES_TO_CHECK))
    if rejected:
        caption = "Rejected slides. The run's decisions.json lists all of them."
        blocks.append(TableBlock(("Slide", "Comment"), list(rejected.items()), caption, _MOST_SLIDES_TO_CHECK))
    reasons = to_check | {slide_id: list[str]() for slide_id in done if slide_id not in flagged}
    for slide_id in rejected:
        reasons[slide_id] = ["rejected", *reasons[slide_id]]
    blocks += _masks(run, dict(sorted(reasons.items(), key=lambda item: not item[1])), most_masks)
    # Half are flagged, so that there are usual slides to compare them with.
    examples = list(flagged)[: _STAINED_SLIDES // 2]
    usual = [slide_id for slide_id in done if slide_id not in examples]
    examples += [usual[row] for row in _spread(len(usual), _STAINED_SLIDES - len(examples))]
    stains = list(_stains(pixels, [done[slide_id] for slide_id in examples], flagged))
    blocks += collapsed("Stain, before and after normalisation", stains)
    blocks += collapsed("Quality measures", list(_quality(list(done.values()))))
    columns = _COLUMNS | _QUALITY
    cells = [[record.get(name) for name in columns.values()] for record in records]
    blocks.append(Collapsed(f"All {len(records):,} slides", [TableBlock(list(columns), cells, "", _MOST_SLIDES)]))
    blocks.append(Collapsed("Method", [Text(_method(run, list(done.values())))]))
    finding = (
        f"{counts['done']:,} of {counted(len(records), 'slide')} gave tiles ({tiles:,} in all). "
        f"Failed: {counts['failed']:,}. Flagged: {len(flagged):,}. Rejected: {len(rejected):,}."
    )
    return Section("Slides", finding, blocks)


def _warnings(statuses: Counter[str], unjudged: list[list[str]], rejected: int) -> Iterator[Block]:
    """`unjudged` has the flags of each flagged slide that nobody has accepted or rejected."""
    outcomes = {"failed": "failed", "empty": "gave no tile"}
    if lost := [
        f"{counted(statuses[name], 'slide')} {outcome}" for name, outcome in outcomes.items() if statuses[name]
    ]:
        yield Caution(f"{' and '.join(lost)}. No analysis can use such a slide.", "serious")
    if unjudged:
        text = f"Of the slides without a decision, {summarise_flags(unjudged)}"
        yield Caution(f"{text}. A flagged slide stays in every analysis unless you reject it.", "serious")
    if rejected:
        text = f"{counted(rejected, 'slide')} {'is' if rejected == 1 else 'are'} rejected"
        yield Caution(f"{text}. Analyses that run after a rejection leave that slide out.", "serious")


def _method(run: Run, records: list[Record]) -> str:
    settings, encoder = run.info["settings"], run.info["encoder"]
    scale = f" at {settings['mpp']:g} µm/px" if settings.get("mpp") else ""
    # A preset may take each slide's own pixels, whatever the run's setting says.
    sizes = [record["mpp"] for record in records if record["mpp"]]
    if sizes and max(sizes) > _LARGEST_MPP_RATIO * min(sizes):
        scale = f" at {format_range(min(sizes), max(sizes))} µm/px, depending on the slide"
    described = f", each described by {encoder['width']:,} features of {encoder['name']}" if encoder else ""
    detectors = Counter(record["tissue_detector"] for record in records if record["tissue_detector"])
    with_counts = [f"{name} ({count:,} slides)" for name, count in detectors.items()]
    names = " and ".join(with_counts if len(detectors) > 1 else detectors)
    found = f" The tissue was found by {names}." if names and not settings.get("masks") else ""
    if min_focus := settings.get("min_focus"):
        dropped = sum(record.get("blurred_tiles", 0) for record in records)
        found += f" {dropped:,} tiles with a focus score below {min_focus:g} were dropped."
    return f"Tiles are {settings['size']} px{scale}{described}.{found}"


def _quality(records: list[Record]) -> Iterator[Block]:
    rows = []
    for heading, name in _QUALITY.items():
        if values := [record[name] for record in records if record.get(name) is not None]:
            rows.append((heading, len(values), *np.percentile(values, (0, 50, 100)).tolist()))
    if rows:
        yield TableBlock(
            ("Measure", "Slides", "Lowest", "Median", "Highest"),
            rows,
            "Slide quality: the fractions of the tiles that are blurred, of the tissue that is folded, and of the "
            "stained matter that is outside the mask. A typical slide has a stain strength of 1.",
        )


def _masks(run: Run, reasons: dict[str, list[str]], most: int) -> Iterator[Block]:
    files = {slide_id: path for slide_id in reasons if (path := run.path / "masks" / f"{slide_id}.jpg").exists()}
    if not files:
        return
    shown = list(files)[:most]
    zooms = [_FLAGGED_ZOOM if reasons[slide_id] else 1 for slide_id in shown[_OPEN_MASKS:]]
    side = math.sqrt(_PIXELS_OF_ALL_MASKS / max(1, sum(zoom**2 for zoom in zooms)))
    sides = [_MASK_PIXELS] * _OPEN_MASKS + [min(_MASK_PIXELS, math.ceil(zoom * side)) for zoom in zooms]
    pictures = [
        Picture(files[slide_id], _caption(slide_id, reasons), _MASK_WIDTH, most_pixels)
        for slide_id, most_pixels in zip(shown, sides, strict=False)
    ]
    beyond = len(files) - len(shown)
    limit = f"The limit of --masks leaves out {beyond:,} of the {len(files):,} masks. " if beyond else ""
    yield Heading("Tissue found")
    yield Text(
        f"{limit}Flagged and rejected slides come first. Tissue is outlined in green, pen ink in orange, and the tiles "
        "in blue. The grey area is left out. `tilestream view RUN` shows every slide at any zoom, and lets you accept "
        "or reject it."
    )
    yield from pictures[:_OPEN_MASKS]
    if more := pictures[_OPEN_MASKS:]:
        yield Collapsed(counted(len(more), "more mask"), more)


def _stains(pixels: RunPixels, records: list[Record], reasons: dict[str, list[str]]) -> Iterator[Block]:
    if not records:
        return
    is_applied = pixels.run.info["settings"].get("stain", "none") != "none"
    use = (
        "The encoder saw the normalised tiles."
        if is_applied
        else "This is a preview: the encoder saw the scanned tiles."
    )
    yield Text(f"Each tile is shown as scanned, and then after Vahadane normalisation. {use}")
    size = shown_tile_size(pixels.run)
    try:
        for record in records:
            coords = pixels.run.coords(record["slide_id"])[_spread(record["tiles"], _STAIN_FIT_TILES)]
            before = pixels.tiles([record["slide_id"]] * len(coords), coords, size)
            caption, fault = _caption(record["slide_id"], reasons), record["stain_flag"]
            if is_applied:
                after = pixels.tiles([record["slide_id"]] * len(coords), coords, size, normalised=True)
            else:
                fitted = Vahadane().fit(before, background_colour_of(record)[0])
                after = fitted.transform(before)
                if fault := fitted.flag_:
                    caption += f" (not normalised: {fault})"
            darker_half = np.argsort(before.mean(axis=(1, 2, 3)))[: max(_STAINED_TILES, len(before) // 2)]
            shown = darker_half[_spread(len(darker_half), _STAINED_TILES)]
            side_um = record["tile_side"] * record["slide_mpp"]
            tiles = [
                Tile(images[row], (record["slide_id"], *coords[row].tolist()), side_um, note)
                for row in shown
                for images, note in ((before, "as scanned"), (after, "not normalised" if fault else "normalised"))
            ]
            yield Tiles(tiles, caption)
    except SlideError as error:
        yield Caution(f"Tiles cannot be shown: {error}.", "general")


def _caption(slide_id: str, reasons: dict[str, list[str]]) -> str:
    return f"{slide_id}: {'; '.join(reasons[slide_id])}" if reasons.get(slide_id) else slide_id


def _spread(count: int, most: int) -> list[int]:
    chosen = min(count, most)
    return [(2 * step + 1) * count // (2 * chosen) for step in range(chosen)]
