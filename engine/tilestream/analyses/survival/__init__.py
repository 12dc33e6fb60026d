"""`survival`: predicts the time to an event from cluster proportions, and compares that with baselines."""
