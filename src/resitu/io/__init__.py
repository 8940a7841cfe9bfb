"""Read cells and atlases, and read and write DREAM entries."""

from resitu._namespace import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
