"""Put dissociated single cells back in their tissue."""

from importlib.metadata import version

import lazy_loader

__version__ = version("resitu")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
