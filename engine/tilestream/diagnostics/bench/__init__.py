"""The `bench` job, which times each stage and other libraries on the same tiles."""
