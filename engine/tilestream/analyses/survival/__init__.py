"""Recurrence risk from cluster shares, and the baselines that it is measured against."""
