"""CARE: Sodhani, Zhang and Pineau, "Multi-Task Reinforcement Learning with Context-based Representations"."""

import lazy_loader

# Lazily, so that the command line can read the settings without waiting for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
