"""The engine in plain NumPy: the oracle for every fast path, and what runs a user's activation."""
