# What is not listed keeps the class's default. Named entries are the settings of benchmarks/proximal_options.py.
default:
  n_timesteps: 300_000
  n_envs: 16

CartPole-v1:
  n_timesteps: 100_000
  n_envs: 16

Pendulum-v1:
  n_timesteps: 300_000
  n_envs: 16
  gamma: 0.9

HalfCheetah-v5:
  n_timesteps: 1_000_000
  n_envs: 16
  normalize: true
  gamma: 0.98
  gae_lambda: 0.92
  deliberation_cost: 0.01
  policy_kwargs: {log_std_init: -1.0}
