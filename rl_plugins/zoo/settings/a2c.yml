# RL Zoo's own entry for an environment comes before this default, which is not tuned.
default:
  n_timesteps: 500_000
  n_envs: 8
