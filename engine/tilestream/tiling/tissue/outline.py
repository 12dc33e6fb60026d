from .result import TissueOutline as TissueOutline  # TEMPORARY
