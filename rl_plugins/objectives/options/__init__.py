"""The losses that learn options, and learn with them."""
