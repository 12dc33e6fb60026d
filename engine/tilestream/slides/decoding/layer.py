from .cpu import Layer as Layer  # noqa  # TEMPORARY
