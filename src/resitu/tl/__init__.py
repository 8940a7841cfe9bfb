"""Tools: place cells, choose genes, and use a mapping."""

from resitu._namespace import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
