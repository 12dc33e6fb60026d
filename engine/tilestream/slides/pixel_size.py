from .settings import COARSEST as COARSEST  # noqa  # TEMPORARY
from .settings import FINEST as FINEST  # noqa  # TEMPORARY
