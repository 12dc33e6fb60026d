"""One package for each analysis. `registry` lists them."""
