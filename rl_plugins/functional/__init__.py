"""Formulas on tensors. This package imports torch alone."""

from rl_plugins.functional.acting import (
    anneal,
    epsilon_greedy,
    masked_argmax,
    mean_plus_std,
    member_values,
    random_choice,
    vote_scores,
)
from rl_plugins.functional.bounds import (
    action_probability_bounds,
    bounded_rewards,
    q_bounds,
    safe_action,
)
from rl_plugins.functional.categorical import categorical_mean, categorical_projection
from rl_plugins.functional.laplacian import eigenoption_rewards, laplacian_terms
from rl_plugins.functional.option_critic import (
    arrival_value,
    continue_or_switch,
    log_prob_and_entropy,
    termination_advantage,
)
from rl_plugins.functional.options import arrival_values
from rl_plugins.functional.policy_gradient import (
    approximate_kl,
    clipped_objective,
    clipped_value,
    standardize,
)
from rl_plugins.functional.q_learning import (
    bootstrap_mask,
    dueling_values,
    greedy_value,
    scaled_noise,
)
from rl_plugins.functional.regression import (
    gaussian_surprise,
    regression_evidence,
    regression_posterior,
    regression_prediction,
)
from rl_plugins.functional.returns import lambda_returns, n_step_window
from rl_plugins.functional.safety import safety_target, safety_values
from rl_plugins.functional.soft_actor_critic import tanh_gaussian
from rl_plugins.functional.task_inference import (
    gated_recurrence,
    gaussian_factor_sums,
    gaussian_kl,
    gaussian_product,
    kl_to_standard_normal,
)
from rl_plugins.functional.tensors import masked_reduce, pick

__all__ = [
    "action_probability_bounds",
    "anneal",
    "approximate_kl",
    "arrival_value",
    "arrival_values",
    "bootstrap_mask",
    "bounded_rewards",
    "categorical_mean",
    "categorical_projection",
    "clipped_objective",
    "clipped_value",
    "continue_or_switch",
    "dueling_values",
    "eigenoption_rewards",
    "epsilon_greedy",
    "gated_recurrence",
    "gaussian_factor_sums",
    "gaussian_kl",
    "gaussian_product",
    "gaussian_surprise",
    "greedy_value",
    "kl_to_standard_normal",
    "lambda_returns",
    "laplacian_terms",
    "log_prob_and_entropy",
    "masked_argmax",
    "masked_reduce",
    "mean_plus_std",
    "member_values",
    "n_step_window",
    "pick",
    "q_bounds",
    "random_choice",
    "regression_evidence",
    "regression_posterior",
    "regression_prediction",
    "safe_action",
    "safety_target",
    "safety_values",
    "scaled_noise",
    "standardize",
    "tanh_gaussian",
    "termination_advantage",
    "vote_scores",
]
