"""`embed` and `tile` as a supervisor that hands out slides, and workers that may crash or hang on them.

Only the workers import PyTorch and the slide libraries.
"""
