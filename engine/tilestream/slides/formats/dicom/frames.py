from .reader import END_OF_ITEMS as END_OF_ITEMS  # noqa  # TEMPORARY
from .reader import EXTENDED_OFFSETS as EXTENDED_OFFSETS  # noqa  # TEMPORARY
from .reader import ITEM as ITEM  # noqa  # TEMPORARY
