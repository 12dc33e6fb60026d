"""The `embed` and `tile` jobs: resuming, and the worker pool."""
