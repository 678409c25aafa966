"""Distributed reinforcement learning from plain sequential env-agent loops.

`__init__.pyi` lists the public names. Each is imported on first use, so that `Remote` and `Program`
need no torch and the command line starts at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
