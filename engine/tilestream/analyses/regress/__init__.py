"""Predicts a number for each patient with attention-based multiple-instance learning."""
