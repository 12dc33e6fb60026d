from .workload import tiles_per_second as tiles_per_second  # TEMPORARY
