"""Networks and acting rules."""

from rl_plugins.modules.acting_rules import (
    ExponentialEGreedy,
    FreshNoise,
    MajorityVote,
    MeanPlusStd,
    MemberPerEpisode,
)
from rl_plugins.modules.ensemble import EnsembleLinear, EnsembleQNetwork
from rl_plugins.modules.option_critic import OptionCriticActor, OptionCriticNetwork
from rl_plugins.modules.q_networks import CandidateScorer, noise_scale, q_network, resample_noise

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
    "noise_scale",
    "q_network",
    "resample_noise",
]
