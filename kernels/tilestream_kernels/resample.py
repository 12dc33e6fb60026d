from .crop import Filter as Filter  # noqa  # TEMPORARY
