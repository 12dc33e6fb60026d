"""The `doctor`, `inspect` and `bench` jobs."""
