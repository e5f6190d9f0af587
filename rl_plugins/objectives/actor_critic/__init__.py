"""The losses of A2C, PPO and SAC."""
