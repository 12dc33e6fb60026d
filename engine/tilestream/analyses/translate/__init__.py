"""`translate`: a CycleGAN turns each class's top tiles into the other's."""
