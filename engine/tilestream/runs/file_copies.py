from .copies import file_fingerprints as file_fingerprints  # noqa  # TEMPORARY
