"""Lists of slides and the tables that describe them."""
