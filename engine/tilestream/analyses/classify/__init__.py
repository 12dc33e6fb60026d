"""`classify` trains CLAM or Annot-CLAM on folds of patients, and applies the models to other runs."""
