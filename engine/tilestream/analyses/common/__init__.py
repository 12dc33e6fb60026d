"""What the analyses share: cohorts, folds, statistics and figures."""
