"""TileStream: plans for each slide, chunks of tiles made ahead of time, and batches."""
