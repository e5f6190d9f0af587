"""Networks and acting rules."""

from rl_plugins.modules.acting_rules import (
    ExponentialEGreedy,
    FreshNoise,
    MajorityVote,
    MeanPlusStd,
    MemberPerEpisode,
)
from rl_plugins.modules.agents.adapter import AgentModule
from rl_plugins.modules.agents.protocol import Agent, Decision
from rl_plugins.modules.bound_rules import SafeAction, SelectBound
from rl_plugins.modules.context_encoders import (
    ContextEncoder,
    ContextFeatures,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
)
from rl_plugins.modules.cost_model import CostModel
from rl_plugins.modules.critics import StackedCritics
from rl_plugins.modules.ensemble import EnsembleLinear, EnsembleQNetwork
from rl_plugins.modules.option_critic import OptionCriticActor, OptionCriticNetwork
from rl_plugins.modules.q_networks import CandidateScorer, noise_scale, q_network, resample_noise
from rl_plugins.modules.reward_gp import RewardGP
from rl_plugins.modules.reward_model import RewardModel
from rl_plugins.modules.safety_critic import SafetyCritic
from rl_plugins.modules.shield import Shield
from rl_plugins.modules.task_latent import TaskLatent

__all__ = [
    "Agent",
    "AgentModule",
    "CandidateScorer",
    "ContextEncoder",
    "ContextFeatures",
    "CostModel",
    "Decision",
    "DeterministicContextEncoder",
    "EnsembleLinear",
    "EnsembleQNetwork",
    "ExponentialEGreedy",
    "FreshNoise",
    "GaussianContextEncoder",
    "MajorityVote",
    "MeanPlusStd",
    "MemberPerEpisode",
    "OptionCriticActor",
    "OptionCriticNetwork",
    "RecurrentContextEncoder",
    "RewardGP",
    "RewardModel",
    "SafeAction",
    "SafetyCritic",
    "SelectBound",
    "Shield",
    "StackedCritics",
    "TaskLatent",
    "noise_scale",
    "q_network",
    "resample_noise",
]
