"""Where saved buffers of format 1 may look for their classes."""

from rl_plugins.sb3._replay_buffers import IndexedDictReplayBuffer, IndexedReplayBuffer

__all__ = ["IndexedDictReplayBuffer", "IndexedReplayBuffer"]
