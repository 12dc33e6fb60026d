"""`filter`: a classifier of tumour tiles. Later steps use only the tiles that it keeps if they are given `--keep`."""
