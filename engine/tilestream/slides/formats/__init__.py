"""One module or folder for each slide format."""
