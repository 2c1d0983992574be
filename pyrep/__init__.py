"""Fused ops for representation learning in RL, and the methods that use them."""

from pkgutil import extend_path

# Python started in a clone imports these sources, and must still find the installed binary.
__path__ = extend_path(__path__, __name__)
