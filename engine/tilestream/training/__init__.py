"""The training loop that every job uses, with mixed precision, CUDA graphs, several ranks and checkpoints."""
