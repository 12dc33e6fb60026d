from .vahadane import StainFits as StainFits  # noqa  # TEMPORARY
