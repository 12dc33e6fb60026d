"""When two spellings name the same slide or patient."""

from collections import defaultdict
from collections.abc import Iterable

from ..slides.files import without_extension, without_scene
from ..storage.urls import locate
from .barcodes import read_barcode
from .names import normalise_name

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


def slide_name(cell: str) -> str:
    """A slide's id, from an id, a file name, a path or a URL."""
    if "://" in cell:
        cell = str(locate(cell))
    name = without_extension(cell.removesuffix(".h5").removesuffix(".pt"))
    # Without an extension, a slash is part of an accession number such as H1000/18.
    return name if name == cell else name.replace("\\", "/").rpartition("/")[2]


def patient_name(cell: str) -> str:
    """A sample's barcode stands for its patient, and a scene's id for its file."""
    return read_barcode(cell).patient_id or without_scene(cell)


def patient_from_name(slide_id: str) -> str:
    """A slide's patient where no table says: the one in its barcode, or else one for each file."""
    return read_barcode(slide_id).patient_id or without_scene(slide_id)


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
