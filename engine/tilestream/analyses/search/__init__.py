"""Finds similar tiles."""
