from .decode import check_stream as check_stream  # noqa  # TEMPORARY
from .decode import read_frame as read_frame  # noqa  # TEMPORARY
