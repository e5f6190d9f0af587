"""Networks and acting rules."""

from rl_plugins.modules.acting_rules import (
    ExponentialEGreedy,
    FreshNoise,
    MajorityVote,
    MeanPlusStd,
    MemberPerEpisode,
)
from rl_plugins.modules.bound_rules import SafeAction, SelectBound
from rl_plugins.modules.ensemble import EnsembleLinear, EnsembleQNetwork
from rl_plugins.modules.option_critic import OptionCriticActor, OptionCriticNetwork
from rl_plugins.modules.q_networks import CandidateScorer, noise_scale, q_network, resample_noise
from rl_plugins.modules.reward_gp import RewardGP
from rl_plugins.modules.reward_model import RewardModel

__all__ = [
    "CandidateScorer",
    "EnsembleLinear",
    "EnsembleQNetwork",
    "ExponentialEGreedy",
    "FreshNoise",
    "MajorityVote",
    "MeanPlusStd",
    "MemberPerEpisode",
    "OptionCriticActor",
    "OptionCriticNetwork",
    "RewardGP",
    "RewardModel",
    "SafeAction",
    "SelectBound",
    "noise_scale",
    "q_network",
    "resample_noise",
]
