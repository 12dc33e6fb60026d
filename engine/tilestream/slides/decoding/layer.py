from .cpu import Layer as Layer  # TEMPORARY
