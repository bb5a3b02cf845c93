"""The recipe for a language-model pre-training run, with its uncertainty.

The public names are listed in __init__.pyi. Each loads on first use, so that importing the package
loads neither torch nor pandas.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
