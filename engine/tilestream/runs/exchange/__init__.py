"""Import from and export to Trident, CLAM and STAMP."""
