# RL Zoo's own entry for an environment comes before this default, which is not tuned.
default:
  n_timesteps: 300_000
  n_envs: 8
  n_steps: 256
