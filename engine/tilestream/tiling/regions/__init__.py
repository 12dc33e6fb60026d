"""The user's masks, annotations and tile lists."""
