"""The losses of meta-RL."""
