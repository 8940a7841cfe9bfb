"""Build an atlas from a shape, a mask or staining images."""

from resitu._namespace import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
