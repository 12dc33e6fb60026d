"""The jobs that a study's steps can run: all those that write to an `out`."""

from ..analyses.common.api import split
from ..analyses.registry import ANALYSES
from ..core.jobs import jobs_among
from ..embedding.api import embed, tile
from ..pretraining.api import pretrain
from ..reporting.api import report
from ..runs.api import export, import_features, select

STEP_JOBS = (
    jobs_among([embed, tile, pretrain, split, select, import_features, export]) | ANALYSES | jobs_among([report])
)
