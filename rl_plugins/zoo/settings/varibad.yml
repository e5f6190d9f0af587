# What is not listed keeps the class's default. Named entries are the settings of benchmarks/varibad.py.
# train_tasks and test_tasks are lists, or numbers of tasks to draw with the environment's sample_tasks.
default: &default
  n_timesteps: 50_000
  n_envs: 8
  train_tasks: 80
  test_tasks: 200

rl_plugins/DiscretePoint-v0: &short
  <<: *default
  n_timesteps: 24_000

rl_plugins/RotatedPoint-v0: *short

rl_plugins/SparsePoint-v0:
  <<: *default
  n_timesteps: 200_000
  n_envs: 32
  train_tasks: 1000

rl_plugins/CheetahVelocity-v0:
  n_timesteps: 400_000
  n_envs: 16
  train_tasks: 100
  test_tasks: 30
  normalize: {norm_reward: false}
  learning_starts: 4000
  warmup_repeat: 0.0
  encoder: regression
  predicts: reward
  latent_dim: 2
  trial_episodes: 1
  gamma: 0.97
  tau: 0.01

# Add "env_kwargs:dict(name='push-v3')" for another problem. Episodes are cut to 100 steps, in evaluations too.
rl_plugins/ML1-v0:
  n_timesteps: 144_000
  n_envs: 16
  train_tasks: 50
  test_tasks: 50
  env_wrapper: [{gymnasium.wrappers.TimeLimit: {max_episode_steps: 100}}]
