seed: 0
device: cpu

env:
  name: CartPole-v1  # any Gymnasium task whose observation is a vector
  num_envs: 16

collector:
  frames_per_batch: 128
  total_frames: 307_200

network:
  n_options: 4
  hidden: [64, 64]

exploration:
  eps_init: 1.0
  eps_end: 0.3
  annealing_num_steps: 150_000

loss:
  entropy_coeff: 0.001
  critic_coeff: 1.0
  termination_margin: 0.0
  deliberation_cost: 0.0
  state_value: max

returns:
  gamma: 0.99
  lmbda: 0.9

optim:
  lr: 2.0e-3  # falls linearly to 0
  target_update_interval: 4

logger:
  backend: csv  # or tensorboard, wandb or mlflow; null for none
  exp_name: option_critic
  interval: 200  # updates between logs
  test_episodes: 10
  test_steps: 1000
