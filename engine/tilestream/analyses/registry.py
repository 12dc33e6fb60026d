"""The list of analyses. The commands, study files, the report and `tilestream.<name>` all come from it."""

from ..core.jobs import jobs_among

# One line for each analysis, in the order of the report.
# isort: off
from .tile_filter.api import filter as filter
from .clusters.api import cluster as cluster
from .pool.api import pool as pool
from .search.api import search as search
from .survival.api import survival as survival
from .classify.api import classify as classify
from .regress.api import regress as regress
from .heatmap.api import heatmap as heatmap
from .predict.api import predict as predict
from .morphometry.api import morphometry as morphometry
from .translate.api import translate as translate
from .expression.api import expression as expression

ANALYSES = jobs_among(*globals().values())
