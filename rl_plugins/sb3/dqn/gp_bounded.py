"""GP-bounded DQN for SB3, on the recipe of the same name."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import Tensor

from rl_plugins import recipes
from rl_plugins._migrations.models import upgraded_gp_parameters
from rl_plugins._util.observations import count_observations
from rl_plugins.modules import Agent, RewardModel
from rl_plugins.recipes.gp_bounded_dqn import NO_COSTS
from rl_plugins.recipes.gp_bounded_dqn import GPBoundedDQNSettings as Settings
from rl_plugins.sb3.common.acting import Choice
from rl_plugins.sb3.common.constraints import true_observation
from rl_plugins.sb3.common.io.export import ExportedPolicy
from rl_plugins.sb3.common.policy import Observation, State
from rl_plugins.sb3.common.settings import arguments, takes_settings
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN


class GPBoundedDQN(EnsembleDQN):
    """Three Q functions, trained on μ - βσ, on the reward, and on μ + βσ of a reward GP.

    The bounds cover uncertainty about the reward, not the network's own error. Where the environment sets
    ``info["reward_observed"]`` to false, the reward is ignored and μ stands in.

    Args:
        **settings: the other fields of ``recipes.GPBoundedDQN.Settings``, such as ``beta``, ``act`` and
            ``cost_key``, and any other argument of ``DQN``.

    Attributes:
        reward_model: the reward's GP. It stays on the CPU, and sees what ``VecNormalize`` was given.
        safety_critic: with a ``cost_key``, the cost's GP and any safety head.
    """

    recipe_class = recipes.GPBoundedDQN
    reward_model: RewardModel
    safety_critic: Any
    cost_key: str | None
    _name = "GPBoundedDQN"
    _has_head: bool  # it stays so if act changes
    _reads_candidates: bool  # false only in an older file

    @takes_settings(Settings)
    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = Settings.learning_rate,
        **settings: Any,
    ) -> None:
        self._reads_candidates = True
        super().__init__(**arguments(locals()))

    def _setup_model(self) -> None:
        self.safety_critic = None  # the checks come before it is built
        self._check_setup()
        vars(self).setdefault("_has_head", self.act == "shield")
        if self.cost_key is not None:
            self.set_random_seed(self.seed)  # the head is built before SB3 does this
        self.reward_model, self.safety_critic = self.recipe.build_gps(self._has_head, self._reads_candidates)
        if self.recipe.acts_safely:
            self.recipe.safety.check_rule()
        super()._setup_model()

    def _change_cost_limit(self, _limit: float) -> None:
        if self.cost_key is None:
            raise ValueError(NO_COSTS)

    # Acting, on the observations as they were before VecNormalize

    def _as_raw(self, observation: Any) -> Any:
        """A batch of the policy's tensors, as the environment gave it. Raises if clipping has lost that."""
        as_batch = partial(self.recipe.inputs.observations, shape=(count_observations(observation),))
        return as_batch(true_observation(self, as_batch(observation)))

    def _recipe_agent(self) -> Agent:
        return self.recipe.agent(self._as_raw)

    def _exported_agent(self, raw_observation: Any) -> Agent:
        return self.recipe.agent(lambda _: raw_observation)

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        if agent is None and self._vec_normalize_env is not None and self.recipe.acts_safely:
            raw = self.recipe.inputs.observations(self._last_original_obs, (self.n_envs,))
            agent = self._exported_agent(raw)
        return super()._act(state, is_first, agent)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        """No caller of ``collect_rollouts`` can give safe acting a random warm-up."""
        if not self.recipe.acts_safely:
            return super()._sample_action(learning_starts, *args, **kwargs)
        actions = super()._sample_action(0, *args, **kwargs)
        self._last_columns = self._last_columns or self._act(None, None).columns  # predict() drops them
        return actions

    def export(self, vec_normalize: Any = None) -> ExportedPolicy:
        """As ``DQN.export``. Safe acting takes its GPs and its head along."""
        if self.act == "shield":
            self.recipe.safety.refresh_head()
        return super().export(vec_normalize)

    def _unexported(self) -> list[Any]:
        if not self.recipe.acts_safely:
            return [self.reward_model, self.safety_critic]
        return [self.reward_model] if self.recipe.settings.safety_threshold is None else []

    # Asking

    def q_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, middle, upper)``, each ``[n_obs, n_actions]``, averaged over members.

        Heads can cross, so lower and upper are the least and the greatest of the three.
        """
        return _arrays(self.recipe.q_bounds(self._as_tensors(observation)))

    def action_probability_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """The least and greatest probability of each action, for a softmax agent with Q within the bounds."""
        return _arrays(self.recipe.action_probability_bounds(self._as_tensors(observation)))

    def reward_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, upper)`` of each action's immediate reward, each ``[n_obs, n_actions]``."""
        return _arrays(self.recipe.reward_bounds(self._as_raw(self._as_tensors(observation))))

    def cost_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, upper)`` of each action's immediate cost, each ``[n_obs, n_actions]``."""
        return _arrays(self.recipe.cost_bounds(self._as_raw(self._as_tensors(observation))))

    def safety_values(self, observation: Observation) -> np.ndarray:
        """Each action's margin or, with a shield, the worst margin to come: ``[n_obs, n_actions]``.

        A margin is 1 for the safest cost so far, and negative for a violation.
        """
        return self.recipe.safety_values(self._as_raw(self._as_tensors(observation))).numpy()

    # Files. The GPs first learn the steps that they have not read.

    def _teach_gps(self) -> None:
        if getattr(buffer := vars(self).get("replay_buffer"), "n_unread", 0):
            self.recipe.feeding.teach(buffer)

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        self._teach_gps()
        return super().get_parameters()

    def _set_parameters(self, parameters: Any, exact_match: bool, device: torch.device | str) -> None:
        super()._set_parameters(upgraded_gp_parameters(self, parameters), exact_match, device)

    def save_replay_buffer(self, path: Any) -> None:
        self._teach_gps()
        super().save_replay_buffer(path)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "safety_critic"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "reward_model.gp", *["safety_critic"] * (self.cost_key is not None)], variables


def _arrays(tensors: Iterable[Tensor]) -> tuple[np.ndarray, ...]:
    return tuple(tensor.cpu().numpy() for tensor in tensors)
