"""The memory that a model's buffer and batches would take."""

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rl_plugins.data.sizes import check_batch_size, check_buffer_size, observation_bytes, transition_bytes


def check_replay_sizes(model: OffPolicyAlgorithm, column_bytes: int = 0, detail: str = "") -> None:
    """Raise ``MemoryError`` for a batch or a buffer that cannot fit. ``detail`` names the columns."""
    observations, actions = model.observation_space, model.action_space
    check_batch_size(model.batch_size, observations, actions)
    if model.replay_buffer is None and stores_plain_arrays(model.replay_buffer_class):
        parts = observation_bytes(observations)
        stored = transition_bytes(observations, actions, 2 - model.optimize_memory_usage) + column_bytes
        check_buffer_size(model.buffer_size, stored, max(*parts, column_bytes), detail)


def stores_plain_arrays(kind: type | None) -> bool:
    """A user's class may compress its data or keep it on disk."""
    return kind is None or kind.__module__.startswith(("stable_baselines3.", "rl_plugins."))
