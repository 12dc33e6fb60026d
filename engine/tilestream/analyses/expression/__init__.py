"""`expression` tests whether gene expression groups the patients as their labels and predictions do."""
