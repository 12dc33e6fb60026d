"""A supervisor that hands out slides, and the workers that process them and may crash or hang.

Only the workers import PyTorch.
"""
