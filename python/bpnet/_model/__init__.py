"""A model's state, and the network, layers and neurons through which users reach it."""
