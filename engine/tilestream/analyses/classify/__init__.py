"""`classify`: CLAM and Annot-CLAM over folds of patients, and their predictions for other runs."""
