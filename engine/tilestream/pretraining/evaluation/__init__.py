"""`evaluate` compares encoders on labelled tiles. `pretrain` scores its checkpoints with the same code."""
