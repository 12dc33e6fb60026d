from .decode import OUTSIDE as OUTSIDE  # noqa  # TEMPORARY
from .decode import TileRequest as TileRequest  # noqa  # TEMPORARY
from .decode import read_stored as read_stored  # noqa  # TEMPORARY
