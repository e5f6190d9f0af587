"""The losses of the DQN family."""
