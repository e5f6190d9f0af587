# What is not listed keeps the class's default. Named entries are the settings of benchmarks/hazard_grid.py and
# benchmarks/ensemble_defaults.py.
default:
  n_timesteps: 50_000

CartPole-v1:
  n_timesteps: 30_000

rl_plugins/HazardGrid-v0:
  n_timesteps: 16_000
  gamma: 0.9
