from .tile_lists import KeepList as KeepList  # noqa  # TEMPORARY
from .tile_lists import is_listed as is_listed  # noqa  # TEMPORARY
