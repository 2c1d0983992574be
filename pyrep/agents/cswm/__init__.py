"""C-SWM: Kipf, van der Pol and Welling, "Contrastive Learning of Structured World Models", ICLR 2020."""

import lazy_loader

# Lazily, so that the command line can read the settings without waiting for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
