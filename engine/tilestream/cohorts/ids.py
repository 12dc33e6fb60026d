"""Slide and patient ids: the columns that hold them, what barcodes say, and when two spellings are one id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..slides.files import slide_id as id_of_path, without_extension, without_scene
from ..storage.gdc import UUID
from ..storage.urls import Url, locate

_UNDECODED_BYTES = re.compile("[\udc80-\udcff]+")
_UUID_FOLDER = re.compile(rf"[/\\]({UUID})[/\\]?$")

_TCGA = re.compile(r"(TCGA-(\w\w)-\w{4})(?:-(\d\d)[A-Z]?(?:-\w+-(DX|TS|BS|MS)\w*)?)?(?![A-Z0-9])", re.IGNORECASE)
_CPTAC = re.compile(r"(C3[LN]-\d{5}(?!\d)|\d\d(?:BR|CO|OV|LU)\d{3}(?!\d))", re.IGNORECASE)

NORMAL = "normal"

# GDC's `slide_id` and `case_id` are UUIDs, so its barcode columns come first.
SLIDE_COLUMNS = (
    *("slide_submitter_id", "slide_id", "slide", "slide_name", "filename", "file_name", "image_id", "path"),
    *("slideid", "slidename", "imageid"),
)
PATIENT_COLUMNS = (
    *("patient_id", "case_submitter_id", "cases_submitter_id", "bcr_patient_barcode", "patient", "case_id", "case"),
    *("subject_id", "submitter_id", "patientid", "participant_id", "participantid", "subjectid", "mrn", "caseid"),
    *("person_id", "patient_number", "patient_no", "usubjid"),
)
SITE_COLUMNS = (
    *("site", "site_id", "tissue_source_site", "center", "centre", "hospital", "institution"),
    *("siteid", "center_id", "centre_id", "hospital_name", "institution_id"),
)


def as_unicode(text: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 bytes of file names and arguments undecoded. This decodes them."""
    return _UNDECODED_BYTES.sub(
        lambda match: match[0].encode(errors="surrogateescape").decode(errors="surrogateescape"), text
    )


def normalise_name(name: str) -> str:
    """Gives the same text for names that differ only in letter case or in how their accents are stored."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", as_unicode(name)).casefold()


@dataclass(frozen=True)
class Barcode:
    """What the name of a TCGA or CPTAC slide says about it."""

    patient_id: str = ""
    site: str = ""
    sample_type: str = ""
    """tumour, normal or control."""
    preparation: str = ""
    """diagnostic or frozen."""


def read_barcode(name: str) -> Barcode:
    """Fields that the name does not give are empty."""
    if match := _TCGA.match(name):
        patient, site, sample, slide = (part.upper() for part in match.groups(""))
        sample_type = {"": "", "1": NORMAL, "2": "control"}.get(sample[:1], "tumour")
        return Barcode(patient, site, sample_type, {"": "", "DX": "diagnostic"}.get(slide, "frozen"))
    match = _CPTAC.match(name)
    return Barcode(match[1].upper()) if match else Barcode()


def slide_name(cell: str) -> str:
    """A slide's id, from an id, a file name, a path or a URL."""
    plain = cell.removesuffix(".h5").removesuffix(".pt")
    if "://" in cell and isinstance(url := locate(plain.removesuffix("*")), Url):
        return id_of_path(url)
    if folder := _UUID_FOLDER.search(cell):  # A series of the Imaging Data Commons that was downloaded.
        return folder[1]
    name = without_extension(re.sub(r"(?i)(?<=\.zarr)[/\\]$", "", plain))
    # Without an extension, a slash is part of an accession number such as H1000/18.
    return name if name == cell else name.replace("\\", "/").rpartition("/")[2]


def patient_name(cell: str) -> str:
    """A sample's barcode stands for its patient, and a scene's id for its file."""
    return read_barcode(cell).patient_id or without_scene(cell)


def patient_from_name(slide_id: str) -> str:
    """The patient of a slide that no table names: the one in its barcode, or else one patient for each file."""
    return patient_name(slide_id)


def short_name(slide_id: str) -> str:
    """A TCGA file is named by its barcode, a dot and a UUID. Tables often leave out the UUID."""
    if slide_id[:5].upper() != "TCGA-":
        return normalise_name(slide_id)
    file_id = without_scene(slide_id)
    return normalise_name(file_id.partition(".")[0] + slide_id[len(file_id) :])


class SlideIndex:
    """Finds slides by name, whatever the letter case or Unicode form, and with or without a TCGA UUID."""

    def __init__(self, slide_ids: Iterable[str]) -> None:
        self._by_short: defaultdict[str, list[str]] = defaultdict(list)
        for slide_id in slide_ids:
            self._by_short[short_name(slide_id)].append(slide_id)

    def find(self, name: str) -> list[str]:
        short, folded = short_name(name), normalise_name(name)
        similar = self._by_short.get(short, [])
        if name in similar:
            return [name]
        return [each for each in similar if folded in (short, normalise_name(each)) or normalise_name(each) == short]
