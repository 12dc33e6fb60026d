"""Argument parsing only. Each command imports its job when it runs."""
