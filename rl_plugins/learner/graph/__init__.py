"""All tracing and compiling, and every use of PyTorch's private names. ``compile=False`` runs none of it."""
