"""Tensors at the engine's edge: describing, checking, converting and capturing them."""
