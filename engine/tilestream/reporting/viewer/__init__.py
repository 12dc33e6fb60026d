"""`tilestream view`: a local web server that shows a run's slides and overlays."""
