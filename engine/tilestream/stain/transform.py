from .vahadane import StainTarget as StainTarget  # noqa  # TEMPORARY
from .vahadane import recolour as recolour  # TEMPORARY
from .vahadane import transforms as transforms  # TEMPORARY
