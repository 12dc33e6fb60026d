"""Bytes from disks and URLs."""
