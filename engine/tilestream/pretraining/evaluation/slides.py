"""Labelled tiles from slides with annotations. They come from the same stream as those of `embed`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from ...cohorts.cohort import Cohort
from ...cohorts.ids import read_barcode
from ...cohorts.settings import CohortSettings
from ...cohorts.slide_list import SlideSource, list_slides
from ...cohorts.tables import is_frame, is_table
from ...core.arrays import BoolArray, Indices
from ...core.devices import Device
from ...core.errors import InputError, SlideError
from ...core.settings import as_list
from ...embedding.stream_config import adapt_to_encoder
from ...runs.copies import file_fingerprints, find_copies
from ...runs.decisions import REJECTED
from ...runs.related import rejected_by_sources
from ...slides.files import without_scene
from ...stream.batches import Batch
from ...stream.plan import SlideJob, SlidePlan, StreamConfig
from ...stream.settings import CacheSettings
from ...stream.tile_stream import stream_events
from ...tiling.regions.annotations import ANNOTATION_EXTENSIONS, read_annotations
from ...tiling.regions.regions import EXCLUDED_BY_DEFAULT, RegionSelector, SlideTiles, is_cut_out
from ...tiling.regions.slide_files import SlideFiles
from ...tiling.settings import RegionSettings, TileSettings
from .settings import EvaluateConfig
from .sources import EncoderBatch, LeftOut, LoadedEncoder, Tile, TileSource, is_blank, pixel_digest

_UNCLASSIFIED, _OUTSIDE = "annotated", "unannotated"
_PIXELS_PER_BATCH = 1 << 24


class SlideTileSource(TileSource):
    def __init__(self, config: EvaluateConfig, device: Device) -> None:
        super().__init__()
        self._config, self._device = config, device
        self._files = SlideFiles(Path(config.annotations or ""), ANNOTATION_EXTENSIONS, "annotation")
        listed, rejected = list_slides(config.tiles), rejected_by_sources(config.tiles)
        self._people = self._patients_and_sites(listed)
        self._slides = [slide for slide in listed if slide.id in self._people and slide.id not in rejected]
        self.left_out += [LeftOut(each.id, REJECTED, rejected[each.id]) for each in listed if each.id in rejected]
        self._find_classes()

    def read(self, settings: TileSettings) -> list[Tile]:
        self._settings = replace(settings, annotations=None, classes=None, exclude_classes=None)
        self.largest_side = settings.size
        self.notes.append(f"Tiles are {settings.size} px at {settings.mpp:g} µm/px.")
        labels: dict[int, dict[tuple[int, int], str]] = {}
        ambiguous: dict[int, int] = {}

        def choose(job: SlideJob) -> None:
            if job.plan:
                try:
                    rows, names, ambiguous[job.index] = self._sample(job.plan)
                except SlideError as error:
                    job.plan = None
                    job.report.fail(str(error))
                    return
                coords = job.plan.selection.coords
                labels[job.index] = {(x, y): name for (x, y), name in zip(coords[rows].tolist(), names, strict=True)}
                job.plan = replace(job.plan, selection=job.plan.selection.subset(np.isin(np.arange(len(coords)), rows)))
                job.emptied_by = job.emptied_by or ("" if len(rows) else "no tile of its tissue has a class")

        stream = StreamConfig.of(replace(self._settings, stain="none", stain_target=None), self._device)
        original_of = find_copies(file_fingerprints(self._slides))
        found = defaultdict[int, list[Tile]](list)
        for event in _events(self._slides, stream, max(1, _PIXELS_PER_BATCH // settings.size**2), choose):
            if isinstance(event, Batch):
                tiles = zip(event.slide.tolist(), event.coords.tolist(), event.images.cpu().numpy(), strict=True)
                for index, (x, y), pixels in tiles:
                    name = self._slides[index].id
                    patient, site = self._people[name]
                    files = without_scene(name), without_scene(original_of.get(name, name))
                    contents = pixel_digest(pixels), is_blank(pixels)
                    found[index].append(Tile(name, labels[index][x, y], patient, name, site, (x, y), files, *contents))
                continue
            report = event.report
            if report.status != "done":
                found.pop(event.index, None)
                has_failed = report.status == "failed"
                reason = "a slide that failed" if has_failed else "a slide without labelled tiles"
                self.left_out.append(LeftOut(report.slide_id, reason, report.reason, has_failed))
        if count := sum(ambiguous.values()):
            self.notes.append(f"Tiles that lie in annotations of two classes are not used: {count:,}.")
        return [tile for index in sorted(found) for tile in found[index]]

    def batches(self, tiles: Sequence[Tile], encoders: Sequence[LoadedEncoder], size: int) -> Iterator[EncoderBatch]:
        rows = defaultdict[str, dict[tuple[int, int] | None, int]](dict)
        for row, tile in enumerate(tiles):
            rows[tile.name][tile.position] = row
        slides = [slide for slide in self._slides if slide.id in rows]

        def choose(job: SlideJob) -> None:
            if job.plan:
                # These tiles have passed the background filter, which must not drop one at another size.
                coords = np.array(list(rows[slides[job.index].id]), np.int64)
                ones = np.ones(len(coords))
                chosen = replace(job.plan.selection, coords=coords, covered=ones, stained=ones, background_limit=ones)
                job.plan = replace(job.plan, selection=chosen)

        streams: dict[object, tuple[StreamConfig, list[int]]] = {}
        for number, each in enumerate(encoders):
            own = each.tile_settings
            settings = replace(self._settings, stain=own.stain, stain_target=own.stain_target, icc=own.icc)
            stream = adapt_to_encoder(StreamConfig.of(settings, self._device), each.encoder)
            key = own.stain, own.icc, stream.target, stream.size, stream.filter
            streams.setdefault(key, (stream, []))[1].append(number)
        for stream, takers in streams.values():
            for event in _events(slides, stream, size, choose):
                if isinstance(event, Batch):
                    places = zip(event.slide.tolist(), event.coords.tolist(), strict=True)
                    yield EncoderBatch(takers, [rows[slides[index].id][x, y] for index, (x, y) in places], event.images)
                elif event.report.tiles != len(rows[name := slides[event.index].id]):
                    cause = event.report.reason or "some tiles are damaged"
                    raise InputError(f"{name} can no longer be read ({cause}); run the command again")

    def _patients_and_sites(self, slides: list[SlideSource]) -> dict[str, tuple[str, str]]:
        config, tables = self._config, as_list(self._config.table)
        if not tables and (config.patient_column or any(slide.patient_id for slide in slides)):
            given = as_list(config.tiles)
            tables = [each for each in given if is_frame(each) or (isinstance(each, Path) and is_table(each))]
        if not tables:
            config.refuse("no table of patients was given", CohortSettings)
            barcodes = {slide.id: read_barcode(slide.id) for slide in slides}
            return {name: (barcode.patient_id, barcode.site) for name, barcode in barcodes.items()}
        cohort = Cohort(tables, list(dict.fromkeys(slide.id for slide in slides)), config.part(CohortSettings))
        self.notes += cohort.notes
        for each in cohort.exclusions:
            self.left_out.append(LeftOut(each.slide_id or each.patient_id or f"row {each.row}", each.reason, each.file))
        members = zip(cohort.members, cohort.text("site"), strict=True)
        return {member.slide_id: (member.patient_id, site) for member, site in members}

    def _find_classes(self) -> None:
        """Make a selector for each class, and decide whether the tissue outside all annotations is a class too."""
        config, areas = self._config, list[tuple[str, ...]]()
        if not any(self._files.has(slide.id) for slide in self._slides):
            raise InputError(f"no file in {config.annotations} is named after one of the slides; check --annotations")
        for slide in self._slides:
            with suppress(SlideError):  # It is reported when the slide's tiles are labelled.
                files = self._files.candidates(slide.id)
                areas += {area.classes for file in files for area in read_annotations(file).areas}
        wanted, unwanted = config.class_names(config.classes), config.class_names(config.exclude_classes)
        present = config.class_names(sorted(name for classes in areas for name in classes))
        if absent := [name for key, name in (wanted | unwanted).items() if key not in present]:
            raise InputError(
                f"no annotation has the class {absent[0]!r} (they have {', '.join(present.values()) or 'no classes'}); "
                "correct --classes or --exclude-classes"
            )
        # A subclass, such as "Tumor: Positive", counts as its parent class.
        usual = sorted(classes[-1] for classes in areas if classes and not is_cut_out(classes, (), unwanted))
        names = list((wanted or config.class_names(usual)).values())
        if config.outside and config.outside.casefold() in present and config.outside not in names:
            raise InputError(f"the annotations have a class {config.outside!r} already; give --outside another name")

        def selector(classes: list[str], exclude: str | None = None) -> RegionSelector:
            listed = cast(str, classes)  # As a list, since a name may contain a comma.
            regions = RegionSettings(annotations=config.annotations, frame=config.frame)
            return RegionSelector(replace(regions, classes=listed, exclude_classes=exclude))

        self._classes = {name: selector([name], config.exclude_classes) for name in names}
        self._classes = self._classes or {_UNCLASSIFIED: selector([], config.exclude_classes)}
        self._outside = config.outside or (_OUTSIDE if len(self._classes) == 1 else None)
        # Annotations that are cut out by default, such as QuPath's Ignore*, are not outside tissue either.
        self._any_annotation = [selector([]), *(selector([name]) for name in EXCLUDED_BY_DEFAULT & present.keys())]
        if self._outside:
            self.notes.append(f"Tissue outside all annotations is the class {self._outside!r}.")

    def _sample(self, plan: SlidePlan) -> tuple[Indices, list[str], int]:
        """Return the chosen rows of the plan's tiles, their classes, and the number of tiles that have two classes."""
        slide, coords, side = plan.slide, plan.selection.coords, plan.selection.geometry.side
        size, bounds = (slide.width, slide.height), slide.reader.header.bounds

        def inside(regions: RegionSelector) -> BoolArray:
            return regions.restrict(SlideTiles(slide.id, coords, side, size, bounds, slide.path))

        members = {name: inside(regions) for name, regions in self._classes.items()}
        counts = np.sum(list(members.values()), axis=0)
        if self._outside:
            annotated = np.any([inside(regions) for regions in self._any_annotation], axis=0)
            file = self._files.find(slide.id, slide.path)
            if len(coords) and not annotated.any() and read_annotations(file).areas:
                # Its tumour would otherwise be labelled as outside tissue.
                return np.zeros(0, np.int64), [], 0
            members[self._outside] = members.get(self._outside, False) | ~annotated
        rng, chosen = np.random.default_rng([self._config.seed, len(coords)]), dict[int, str]()
        for name, is_member in members.items():
            rows = rng.permutation(np.flatnonzero(is_member & (counts < 2)))[: self._config.tiles_per_class]
            chosen |= dict.fromkeys(rows.tolist(), name)
        return np.array(list(chosen), np.int64), list(chosen.values()), int((counts > 1).sum())


def _events(
    slides: list[SlideSource], stream: StreamConfig, batch_size: int, choose: Callable[[SlideJob], None]
) -> Iterator[Batch | SlideJob]:
    """Plans are cached, so the tissue of a slide is found once, however often its tiles are read."""
    with closing(stream_events(slides, stream, batch_size, choose, CacheSettings())) as events:
        yield from events
