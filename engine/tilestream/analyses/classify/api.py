from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import ClassifyConfig

if TYPE_CHECKING:
    from .result import ClassifyResult


@job(ClassifyConfig)
def classify(config: ClassifyConfig) -> ClassifyResult:
    """Predict a label for each patient with CLAM, or with Annot-CLAM inside --annotations."""
    from .job import run

    return run(config)
