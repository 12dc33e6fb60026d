"""What the commands do. Jobs meet through the run folder."""
