"""Errors, limits, array types, devices, threads, atomic writes and settings."""
