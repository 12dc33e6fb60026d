"""Chooses a slide's tiles: a grid at a physical size, restricted to tissue and to the user's regions."""
