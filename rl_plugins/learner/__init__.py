"""One update for any TorchRL loss, eager or compiled."""

from rl_plugins.learner.learner import Learner
from rl_plugins.learner.result import NonFiniteError, UpdateResult
from rl_plugins.learner.safety import SafetyLearner, violation_updates
from rl_plugins.learner.targets import TargetUpdate

__all__ = ["Learner", "NonFiniteError", "SafetyLearner", "TargetUpdate", "UpdateResult", "violation_updates"]
