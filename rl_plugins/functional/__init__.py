"""Formulas on tensors. This package imports torch alone."""

from rl_plugins.functional.acting import anneal as anneal
from rl_plugins.functional.acting import epsilon_greedy as epsilon_greedy
from rl_plugins.functional.acting import masked_argmax as masked_argmax
from rl_plugins.functional.acting import mean_plus_std as mean_plus_std
from rl_plugins.functional.acting import member_values as member_values
from rl_plugins.functional.acting import random_choice as random_choice
from rl_plugins.functional.acting import vote_scores as vote_scores
from rl_plugins.functional.bounds import action_probability_bounds as action_probability_bounds
from rl_plugins.functional.bounds import bounded_rewards as bounded_rewards
from rl_plugins.functional.bounds import q_bounds as q_bounds
from rl_plugins.functional.bounds import safe_action as safe_action
from rl_plugins.functional.option_critic import arrival_value as arrival_value
from rl_plugins.functional.option_critic import continue_or_switch as continue_or_switch
from rl_plugins.functional.option_critic import log_prob_and_entropy as log_prob_and_entropy
from rl_plugins.functional.option_critic import termination_advantage as termination_advantage
from rl_plugins.functional.policy_gradient import approximate_kl as approximate_kl
from rl_plugins.functional.policy_gradient import clipped_objective as clipped_objective
from rl_plugins.functional.policy_gradient import clipped_value as clipped_value
from rl_plugins.functional.policy_gradient import standardize as standardize
from rl_plugins.functional.q_learning import bootstrap_mask as bootstrap_mask
from rl_plugins.functional.q_learning import dueling_values as dueling_values
from rl_plugins.functional.q_learning import greedy_value as greedy_value
from rl_plugins.functional.q_learning import scaled_noise as scaled_noise
from rl_plugins.functional.returns import lambda_returns as lambda_returns
from rl_plugins.functional.returns import n_step_window as n_step_window
from rl_plugins.functional.soft_actor_critic import tanh_gaussian as tanh_gaussian
from rl_plugins.functional.task_inference import gated_recurrence as gated_recurrence
from rl_plugins.functional.task_inference import gaussian_factor_sums as gaussian_factor_sums
from rl_plugins.functional.task_inference import gaussian_product as gaussian_product
from rl_plugins.functional.task_inference import kl_to_standard_normal as kl_to_standard_normal
from rl_plugins.functional.tensors import masked_reduce as masked_reduce
from rl_plugins.functional.tensors import pick as pick

__all__ = sorted(name for name, value in globals().items() if callable(value))
