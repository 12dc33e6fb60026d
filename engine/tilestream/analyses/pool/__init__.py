"""`pool` makes one vector for each slide from the features of its tiles."""
