"""TileStream, which plans each slide, decodes its tiles ahead of time in chunks, and yields batches."""
