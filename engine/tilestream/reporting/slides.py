"""The first section: what became of each slide, which ones are flagged, their masks and their stain."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..analyses.common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, TableBlock, Text
from ..analyses.common.figures import tile_sheet
from ..core.errors import SlideError
from ..runs.pixels import RunPixels, background_colour_of
from ..runs.run import Record, Run
from ..stain.vahadane import Vahadane

_OPEN_MASKS, _MASK_WIDTH = 10, 196
_STAINED_SLIDES, _STAIN_FIT_TILES, _STAINED_TILES, _TILE_SIDE = 6, 24, 4, 160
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

    counts = Counter(status.values())
    figures = [(f"{counts[name]:,}", f"slides {name}") for name in ("done", "empty", "failed")]
    figures += [(f"{len(flagged):,}", "slides flagged"), (f"{sum(each['tiles'] for each in records):,}", "tiles")]
    blocks: list[Block] = [Headline(figures), Text(_method(run, list(done.values())))]
    if to_check := unusable | flagged:
        rows = [(slide_id, status[slide_id], "; ".join(why)) for slide_id, why in to_check.items()]
        blocks.append(
            TableBlock(("Slide", "Status", "Why"), rows, "Slides to look at. Flagged slides stay in every analysis.")
        )
    blocks += _quality(list(done.values()))
    columns = _COLUMNS | _QUALITY
    everything = TableBlock(list(columns), [[record.get(name) for name in columns.values()] for record in records])
    blocks.append(Collapsed(f"All {len(records):,} slides", [everything]))
    blocks += _masks(run, to_check | {slide_id: [] for slide_id in done if slide_id not in flagged}, most_masks)
    # Half are flagged, so that there are usual slides to compare them with.
    examples = list(flagged)[: _STAINED_SLIDES // 2]
    usual = [slide_id for slide_id in done if slide_id not in examples]
    examples += [usual[row] for row in _spread(len(usual), _STAINED_SLIDES - len(examples))]
    blocks += _stains(pixels, [done[slide_id] for slide_id in examples], flagged)
    return Section("Slides", blocks)


def _method(run: Run, records: list[Record]) -> str:
    settings, encoder = run.info["settings"], run.info["encoder"]
    scale = f" at {settings['mpp']:g} µm/px" if settings.get("mpp") else ""
    # A preset may take each slide's own pixels, whatever the run's setting says.
    sizes = [record["mpp"] for record in records if record["mpp"]]
    if sizes and max(sizes) > _LARGEST_MPP_RATIO * min(sizes):
        scale = f" at {min(sizes):.3g} to {max(sizes):.3g} µm/px, depending on the slide"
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
    pictures = [Picture(path, _caption(slide_id, reasons), _MASK_WIDTH) for slide_id, path in files.items()][:most]
    if pictures:
        yield Heading("Tissue found")
        yield Text("Tissue is outlined in green, pen ink in orange, and the tiles in blue. The grey area is left out.")
        yield from pictures[:_OPEN_MASKS]
    if more := pictures[_OPEN_MASKS:]:
        yield Collapsed(f"{len(more):,} more of {len(files):,} slides", more)


def _stains(pixels: RunPixels, records: list[Record], reasons: dict[str, list[str]]) -> Iterator[Block]:
    if not records:
        return
    is_applied = pixels.run.info["settings"].get("stain", "none") != "none"
    use = "The encoder saw the lower row." if is_applied else "This is a preview: the encoder saw the upper row."
    yield Heading("Stain")
    yield Text(f"Tiles as scanned (above) and after Vahadane normalisation (below). {use}")
    try:
        for record in records:
            coords = pixels.run.coords(record["slide_id"])[_spread(record["tiles"], _STAIN_FIT_TILES)]
            before = pixels.tiles([record["slide_id"]] * len(coords), coords, _TILE_SIDE)
            caption = _caption(record["slide_id"], reasons)
            if is_applied:
                after = pixels.tiles([record["slide_id"]] * len(coords), coords, _TILE_SIDE, normalised=True)
            else:
                fitted = Vahadane().fit(before, background_colour_of(record)[0])
                after = fitted.transform(before)
                if fitted.flag_:
                    caption += f" (not normalised: {fitted.flag_})"
            darker_half = np.argsort(before.mean(axis=(1, 2, 3)))[: max(_STAINED_TILES, len(before) // 2)]
            shown = darker_half[_spread(len(darker_half), _STAINED_TILES)]
            yield Picture(tile_sheet([before[shown], after[shown]]), caption, 336)
    except SlideError as error:
        yield Caution(f"Tiles cannot be shown: {error}.")


def _caption(slide_id: str, reasons: dict[str, list[str]]) -> str:
    return f"{slide_id}: {'; '.join(reasons[slide_id])}" if reasons.get(slide_id) else slide_id


def _spread(count: int, most: int) -> list[int]:
    chosen = min(count, most)
    return [(2 * step + 1) * count // (2 * chosen) for step in range(chosen)]
