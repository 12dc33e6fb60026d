"""`filter`: a classifier of tumour tiles, whose verdicts `--keep` follows."""
