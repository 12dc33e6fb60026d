"""`cluster` groups tiles with similar features."""
