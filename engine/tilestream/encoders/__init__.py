"""Loads tile encoders with their preprocessing, and runs them quickly."""
