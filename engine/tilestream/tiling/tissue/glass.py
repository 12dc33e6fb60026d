from .features import Colour as Colour  # TEMPORARY
