"""Where saved buffers may look for their classes."""

from rl_plugins.sb3.common.replay_buffers import IndexedDictReplayBuffer, IndexedReplayBuffer

__all__ = ["IndexedDictReplayBuffer", "IndexedReplayBuffer"]
