"""Recurrent networks that compute by settling down. The public names are listed in `__init__.pyi`."""

import lazy_loader

# Names load on first use, so that `jaxnet --help` does not wait for JAX, nor a solve for Matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.1.0"
