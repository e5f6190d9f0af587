# What is not listed keeps the class's default. Named entries are the settings of benchmarks/pearl.py.
# train_tasks and test_tasks are lists, or numbers of tasks to draw with the environment's sample_tasks.
default: &default
  n_timesteps: 100_000
  n_envs: 8
  train_tasks: 80
  test_tasks: 20

rl_plugins/DiscretePoint-v0: &short
  <<: *default
  n_timesteps: 24_000

rl_plugins/RotatedPoint-v0: *short

rl_plugins/SparsePoint-v0:
  <<: *default
  n_timesteps: 48_000
  critic_reward_key: dense_reward
  posterior_episodes: 4
  rl_episodes: 0
  context_buffer_size: 100
  consecutive_context: false

rl_plugins/CheetahVelocity-v0: &cheetah
  n_timesteps: 200_000
  n_envs: 4
  train_tasks: 100
  test_tasks: 30

rl_plugins/CheetahDirection-v0:
  <<: *cheetah
  n_timesteps: 100_000
  train_tasks: 2
  test_tasks: 2

# Add "env_kwargs:dict(name='push-v3')" for another problem. Episodes are cut to 100 steps, in evaluations too.
rl_plugins/ML1-v0:
  n_timesteps: 144_000
  n_envs: 16
  train_tasks: 50
  test_tasks: 50
  env_wrapper: [{gymnasium.wrappers.TimeLimit: {max_episode_steps: 100}}]
