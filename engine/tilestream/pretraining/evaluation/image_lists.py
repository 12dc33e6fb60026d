"""Lists the labelled images of a folder of classes, or of a table."""

from collections.abc import Iterator
from pathlib import Path

from ...cohorts.columns import canonical_value
from ...cohorts.id_columns import patient_column
from ...cohorts.ids import SITE_COLUMNS, Barcode, read_barcode
from ...cohorts.patients import PatientLinker
from ...cohorts.settings import TableLike
from ...cohorts.tables import Table, column_key, is_missing, is_no_id, read_table
from ...core.errors import InputError, one_line
from ...core.settings import as_list, flag
from ...runs.results.reader import MANIFEST
from .settings import EvaluateConfig
from .sources import LeftOut, Tile

IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".ppm", ".gif")

_PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "image", "file", "filename", "file_name")
_SLIDE_COLUMNS = ("slide_id", "slide", "slide_name", "slideid", "slidename", "slide_submitter_id", "wsi_id", "wsi")
_PARTS_OF_A_SPLIT = {"train", "training", "val", "valid", "validation", "test", "testing"}

Listed = LeftOut | tuple[Tile, Path]


def list_folder(folder: Path) -> Iterator[Listed]:
    """An image's class is the subfolder that it is in, at any depth."""
    classes = [entry for entry in _entries(folder) if entry.is_dir()]
    if len(classes) < 2:
        raise InputError(
            f"{folder} needs a subfolder of images for each of at least two classes, but has {len(classes)}; "
            "sort the images into subfolders, or give --annotations if these are slides"
        )
    if len(parts := [entry for entry in classes if entry.name.casefold() in _PARTS_OF_A_SPLIT]) > 1:
        raise InputError(
            f"{parts[0]} is a part of a split, and not a class; give that folder itself, or a table of all the images"
        )
    for entry in _entries(folder):
        if entry not in classes:
            yield LeftOut(entry.name, "not in the subfolder of a class")
            continue
        files = list(_files(entry))
        if not files:
            yield LeftOut(entry.name, "an empty folder")
        for file in files:
            name = file.relative_to(folder)
            if file.suffix.lower() in IMAGE_EXTENSIONS:
                barcode = _barcode_in(*name.parts[1:])
                yield Tile(name.as_posix(), entry.name, barcode.patient_id, site=barcode.site), file
            else:
                yield LeftOut(name.as_posix(), "not an image file")


def list_table(source: TableLike, config: EvaluateConfig, notes: list[str]) -> Iterator[Listed]:
    """Adds to `notes` a sentence on the columns that were used."""
    table = read_table(source, _PATH_COLUMNS, "add a path column, with the path of each image")
    ignored = set(map(column_key, as_list(config.ignore_column)))

    def find(option: str, usual: tuple[str, ...]) -> str | None:
        named = getattr(config, option)
        if not named:
            return table.first_of(key for key in usual if key not in ignored)
        if column_key(named) not in table.columns and (option, named) != ("site_column", "barcode"):
            raise InputError(f"there is no column {named!r} in {table.path}; check {flag(option)}")
        return table.first_of([column_key(named)])

    path_key, label_key = table.first_of(_PATH_COLUMNS) or "", find("label", ("label", "class"))
    if not label_key:
        remedy = "name the column of classes with --label, or give --annotations if these are slides"
        raise InputError(f"{table.path} has no 'label' column; {remedy}")
    slide_key, site_key = find("slide_column", _SLIDE_COLUMNS), find("site_column", SITE_COLUMNS)
    patient_key = patient_column(table, find("patient_column", ()), ignored)
    used = {"classes": label_key, "patients": patient_key, "slides": slide_key, "sites": site_key}
    columns = ", ".join(f"{role} from {table.titles[key]!r}" for role, key in used.items() if key)
    notes.append(f"Columns of {table.path.name}: {columns}.")

    labels, sites = _values(table, label_key), _values(table, site_key)
    slides = ["" if is_no_id(cell) else cell for cell in table.columns[slide_key]] if slide_key else [""] * len(labels)
    patients = _patients(table, slide_key or path_key, patient_key, ignored)
    patient_of = {slide: patient for slide, patient in zip(slides, patients, strict=True) if slide and patient}
    has_patients, has_slides = any(patients), any(slides)
    for row, name in enumerate(table.columns[path_key]):
        barcode = _barcode_in(slides[row], *Path(name).parts)
        patient = patients[row] or patient_of.get(slides[row]) or barcode.patient_id
        if not name:
            yield LeftOut(f"row {table.lines[row]}", "no path")
        elif not labels[row]:
            yield LeftOut(name, "no label")
        elif not patient and (has_patients or (has_slides and not slides[row])):
            # It could come from any of the test patients.
            yield LeftOut(name, "its patient is unknown" if has_patients else "its slide is unknown")
        elif "://" in name:
            raise InputError(f"{table.place(path_key, [row])} is a URL; download the images, and list their paths")
        else:
            path = Path(name).expanduser()
            beside_table = table.path.parent / path
            path = path if path.exists() and not beside_table.exists() else beside_table
            yield Tile(name, labels[row], patient, slides[row], sites[row] or barcode.site), path


def _values(table: Table, key: str | None) -> list[str]:
    """A column's cells. Those that mean the same, such as 1 and 1.0, get the same spelling."""
    cells, spellings = table.columns[key] if key else [""] * len(table.lines), dict[str | float, str]()
    same = {cell: spellings.setdefault(canonical_value(cell), cell) for cell in dict.fromkeys(cells)}
    return ["" if is_missing(cell) else same[cell] for cell in cells]


def _patients(table: Table, slide_key: str, patient_key: str | None, ignored: set[str]) -> list[str]:
    linker = PatientLinker([(table, slide_key, patient_key)], ignored)
    patient_id = linker.resolve()[0]
    rows = (filter(None, [column.identifier(row) for column in linker.columns[0]]) for row in range(len(table.lines)))
    return [next((patient_id[found] for found in identifiers), "") for identifiers in rows]


def _barcode_in(*names: str) -> Barcode:
    return next((barcode for barcode in map(read_barcode, names) if barcode.patient_id), Barcode())


def _entries(folder: Path) -> list[Path]:
    """Hidden files are not images of the user's, and neither are results that were written into the folder."""
    try:
        visible = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
        return [entry for entry in visible if not (entry / MANIFEST).exists()]
    except OSError as error:
        raise InputError(f"cannot list {folder} ({one_line(error)}); check its permissions") from error


def _files(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in parents:  # A link may lead back up the tree.
        for entry in _entries(folder):
            yield from _files(entry, parents | {real}) if entry.is_dir() else [entry]
