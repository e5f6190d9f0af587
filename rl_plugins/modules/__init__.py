"""Networks and acting rules."""

from rl_plugins.modules.agents.adapter import AgentModule
from rl_plugins.modules.agents.options import OptionReport
from rl_plugins.modules.agents.protocol import Agent, Decision
from rl_plugins.modules.critics import StackedCritics
from rl_plugins.modules.gp.bound_rules import SafeAction, SelectBound
from rl_plugins.modules.gp.reward_gp import RewardGP
from rl_plugins.modules.gp.reward_model import RewardModel
from rl_plugins.modules.meta.belief_encoder import BeliefEncoder, WindowedEncoder
from rl_plugins.modules.meta.context_encoders import (
    ContextEncoder,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
)
from rl_plugins.modules.meta.context_features import ContextFeatures
from rl_plugins.modules.meta.factor_encoders import FactorEncoder, RegressionEncoder
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.modules.meta.task_latent import TaskBelief, TaskLatent
from rl_plugins.modules.meta.trial_encoders import GRUTrialEncoder, TrialEncoder
from rl_plugins.modules.normalized import NormalizedActor, NormalizedCritics
from rl_plugins.modules.options.duration import DurationTuner
from rl_plugins.modules.options.given import GivenOptions
from rl_plugins.modules.options.goals import GoalNetwork
from rl_plugins.modules.options.option import Option
from rl_plugins.modules.options.option_critic import OptionCriticActor, OptionCriticNetwork
from rl_plugins.modules.options.option_dqn import OptionDQNActor
from rl_plugins.modules.safety.action_shield import ActionShield, Alarm
from rl_plugins.modules.safety.cost_model import CostModel
from rl_plugins.modules.safety.critic import SafetyCritic
from rl_plugins.modules.safety.shield import Shield
from rl_plugins.modules.units import ActionScale, ObservationScale, RewardScale
from rl_plugins.modules.values.acting_rules import (
    ExponentialEGreedy,
    FreshNoise,
    MajorityVote,
    MeanPlusStd,
    MemberPerEpisode,
)
from rl_plugins.modules.values.ensemble import EnsembleLinear, EnsembleQNetwork
from rl_plugins.modules.values.q_networks import CandidateScorer, noise_scale, q_network, resample_noise

__all__ = [
    "ActionScale",
    "ActionShield",
    "Agent",
    "AgentModule",
    "Alarm",
    "BeliefEncoder",
    "CandidateScorer",
    "ContextEncoder",
    "ContextFeatures",
    "CostModel",
    "Decision",
    "DeterministicContextEncoder",
    "DurationTuner",
    "EnsembleLinear",
    "EnsembleQNetwork",
    "ExponentialEGreedy",
    "FactorEncoder",
    "FreshNoise",
    "GRUTrialEncoder",
    "GaussianContextEncoder",
    "GivenOptions",
    "GoalNetwork",
    "MajorityVote",
    "MeanPlusStd",
    "MemberPerEpisode",
    "NormalizedActor",
    "NormalizedCritics",
    "ObservationScale",
    "Option",
    "OptionCriticActor",
    "OptionCriticNetwork",
    "OptionDQNActor",
    "OptionReport",
    "RecurrentContextEncoder",
    "RegressionEncoder",
    "RewardGP",
    "RewardModel",
    "RewardScale",
    "SafeAction",
    "SafetyCritic",
    "SelectBound",
    "Shield",
    "StackedCritics",
    "StepPredictor",
    "TaskBelief",
    "TaskLatent",
    "TrialEncoder",
    "WindowedEncoder",
    "noise_scale",
    "q_network",
    "resample_noise",
]
