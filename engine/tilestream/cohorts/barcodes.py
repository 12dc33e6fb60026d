from .ids import NORMAL as NORMAL  # noqa  # TEMPORARY
from .ids import Barcode as Barcode  # noqa  # TEMPORARY
from .ids import read_barcode as read_barcode  # noqa  # TEMPORARY
