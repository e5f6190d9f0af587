# What is not listed keeps the class's default.
default:
  n_timesteps: 100_000
  discover: goals
