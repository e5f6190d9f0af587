# RL Zoo's own entry for an environment comes before this default, which is not tuned.
default:
  n_timesteps: 100_000
  # With the class's defaults, the target would move only ten times in so short a run.
  learning_rate: 1.0e-3
  buffer_size: 100_000
  batch_size: 128
  target_update_interval: 250
  double: true
