"""`translate` trains a CycleGAN that turns the top tiles of each class into the other class."""
