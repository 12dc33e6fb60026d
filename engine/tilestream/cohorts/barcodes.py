"""What the name of a TCGA or CPTAC slide says about it."""

import re
from dataclasses import dataclass

_TCGA = re.compile(r"(TCGA-(\w\w)-\w{4})(?:-(\d\d)[A-Z]?(?:-\w+-(DX|TS|BS|MS)\w*)?)?(?![A-Z0-9])", re.IGNORECASE)
_CPTAC = re.compile(r"(C3[LN]-\d{5}(?!\d)|\d\d(?:BR|CO|OV|LU)\d{3}(?!\d))", re.IGNORECASE)

NORMAL = "normal"


@dataclass(frozen=True)
class Barcode:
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
        sample_type = sample and {"0": "tumour", "1": NORMAL, "2": "control"}.get(sample[0], "tumour")
        return Barcode(patient, site, sample_type, slide and ("diagnostic" if slide == "DX" else "frozen"))
    match = _CPTAC.match(name)
    return Barcode(match[1].upper()) if match else Barcode()
