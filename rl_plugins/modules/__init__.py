"""Networks and acting rules."""

from rl_plugins.modules.acting_rules import ExponentialEGreedy as ExponentialEGreedy
from rl_plugins.modules.acting_rules import FreshNoise as FreshNoise
from rl_plugins.modules.acting_rules import MajorityVote as MajorityVote
from rl_plugins.modules.acting_rules import MeanPlusStd as MeanPlusStd
from rl_plugins.modules.acting_rules import MemberPerEpisode as MemberPerEpisode
from rl_plugins.modules.agents.adapter import AgentModule as AgentModule
from rl_plugins.modules.agents.protocol import Agent as Agent
from rl_plugins.modules.agents.protocol import Decision as Decision
from rl_plugins.modules.bound_rules import SafeAction as SafeAction
from rl_plugins.modules.bound_rules import SelectBound as SelectBound
from rl_plugins.modules.context_encoders import ContextEncoder as ContextEncoder
from rl_plugins.modules.context_encoders import ContextFeatures as ContextFeatures
from rl_plugins.modules.context_encoders import DeterministicContextEncoder as DeterministicContextEncoder
from rl_plugins.modules.context_encoders import GaussianContextEncoder as GaussianContextEncoder
from rl_plugins.modules.context_encoders import RecurrentContextEncoder as RecurrentContextEncoder
from rl_plugins.modules.critics import StackedCritics as StackedCritics
from rl_plugins.modules.ensemble import EnsembleLinear as EnsembleLinear
from rl_plugins.modules.ensemble import EnsembleQNetwork as EnsembleQNetwork
from rl_plugins.modules.option_critic import OptionCriticActor as OptionCriticActor
from rl_plugins.modules.option_critic import OptionCriticNetwork as OptionCriticNetwork
from rl_plugins.modules.q_networks import CandidateScorer as CandidateScorer
from rl_plugins.modules.q_networks import noise_scale as noise_scale
from rl_plugins.modules.q_networks import q_network as q_network
from rl_plugins.modules.q_networks import resample_noise as resample_noise
from rl_plugins.modules.reward_gp import RewardGP as RewardGP
from rl_plugins.modules.reward_model import RewardModel as RewardModel
from rl_plugins.modules.task_latent import TaskLatent as TaskLatent

__all__ = sorted(name for name, value in globals().items() if callable(value))
