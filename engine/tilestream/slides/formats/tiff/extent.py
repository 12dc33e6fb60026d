from .pyramid import check_extent as check_extent  # noqa  # TEMPORARY
