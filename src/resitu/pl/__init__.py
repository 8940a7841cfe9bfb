"""Plots. Each returns its axes, and neither shows nor saves."""

from resitu._namespace import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
