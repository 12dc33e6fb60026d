from .result import MaskPicture as MaskPicture  # TEMPORARY
