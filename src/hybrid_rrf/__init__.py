"""Hybrid retrieval by reciprocal rank fusion. Names load on first use, so importing is free."""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # see __init__.pyi
