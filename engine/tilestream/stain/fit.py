from .vahadane import StainFits as StainFits  # TEMPORARY
