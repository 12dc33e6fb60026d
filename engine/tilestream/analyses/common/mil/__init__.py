"""Attention-based multiple-instance learning (MIL), which `classify`, `regress` and `survival` share."""
