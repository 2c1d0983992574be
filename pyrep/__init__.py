"""Fused ops for representation learning in RL, and the methods that use them."""
