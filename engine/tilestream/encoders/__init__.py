"""Models by name, their preprocessing as data, and fast inference."""
