"""How a model acts: in ``predict`` and ``observe``, and while it collects."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from rl_plugins._util.library_code import are_library_code, is_untouched
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Agent, Alarm
from rl_plugins.sb3.common.acting import Actor, Choice, predicting_agent
from rl_plugins.sb3.common.constraints import alarmed, take_six_values
from rl_plugins.sb3.common.env import masks
from rl_plugins.sb3.common.env import spaces as tidy
from rl_plugins.sb3.common.env.checks import (
    require_finite_observation,
)
from rl_plugins.sb3.common.env.normalization import (
    with_finals,
)
from rl_plugins.sb3.common.env.serving import Served, evaluated_env, watching
from rl_plugins.sb3.common.policy import AgentPolicy, Observation, State, predict
from rl_plugins.sb3.common.recipe_model import RecipeModel


class ActingModel(RecipeModel):
    """Acts through the recipe's agent, under any masks and shield."""

    def predict(
        self,
        observation: Observation,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        return_alarm: bool = False,
    ) -> Any:
        """The action, and the ``state`` to pass in at the next step. ``state=None`` starts an episode.

        Args:
            action_masks: marks the valid actions, as in sb3-contrib.
            return_alarm: also return the ``Alarm`` of the model's shield, as a third value.
        """
        served = evaluated_env()
        env = served.env if served is not None and served.is_first_step else None
        if env is not None and self._normalize_like(env) and isinstance(env, VecNormalize):
            observation = env.normalize_obs(env.get_original_obs())
        if env is not None and isinstance(self.policy, AgentPolicy) and self._agent().observes:
            warnings.warn(
                f"evaluate_policy shows {type(self).__name__} no rewards, so this is its score without "
                "adapting. Use rl_plugins.sb3.evaluate_adaptation(model, env, tasks).",
                stacklevel=3,
            )
        if env is not None and self.recipe.cost_keys(self):
            take_six_values(env)
        served = served or self._served
        if action_masks is None and served is not None and self.use_masking:
            action_masks = served.read_masks()
        if action_masks is None and self._expects_masks:
            raise ValueError(masks.FORGOTTEN)
        seen = self._tidy(observation)
        require_finite_observation(self.policy, seen, self.recipe.needs().padding)
        with self._serving(served):
            actions, state = self._predict(seen, state, episode_start, deterministic, action_masks)
            alarm: Alarm | None = None
            if return_alarm or (self._constraints is not None and self._constraints.shield is not None):
                actions, alarm = alarmed(self, seen, actions, action_masks)
        if seen is not observation and self._original_spaces is not None:
            actions = tidy.original_action(actions, self._original_spaces[1])
        return (actions, state, alarm) if return_alarm else (actions, state)

    @contextmanager
    def masks_from(self, env: Any) -> Iterator[None]:
        """Within this, ``predict`` obeys the ``action_masks()`` or ``info["action_mask"]`` of ``env``.

        Masks in ``info`` are known from the first ``reset`` or ``step`` within the block.
        """
        with watching(env) as served, self._serving(served):
            yield

    @contextmanager
    def _serving(self, served: Served | None) -> Iterator[None]:
        previous, self._served = self._served, served
        try:
            yield
        finally:
            self._served = previous

    def _served_env(self) -> Any:
        """The environment that ``predict`` is acting in, as far as that is known."""
        return self.env if self._served is None else self._served.env

    def observe(
        self,
        state: State | None,
        observation: Observation,
        action: Any,
        reward: Any,
        next_observation: Observation,
    ) -> State | None:
        """Tell the agent what happened, and get the ``state`` for the next ``predict``.

        Observations and actions are as in ``predict``, single or batched, and rewards as the environment paid
        them. An agent with nothing to learn from a transition returns ``state`` unchanged.
        """
        if not isinstance(self.policy, AgentPolicy):
            return state
        seen = self._tidy(observation)
        if seen is not observation and self._original_spaces is not None:
            action = tidy.tidy_action(action, self._original_spaces[1])
        return self.policy.observe(state, seen, action, reward, self._tidy(next_observation))

    def _predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[np.ndarray, State | None]:
        if action_masks is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        agent = predicting_agent(self.policy, self._agent(), has_mask=True)
        return predict(self.policy, agent, observation, state, episode_start, deterministic, action_masks)

    def _deterministic_actions(self, state: State | None) -> np.ndarray:
        """Those where the environments stand."""
        return self._predict(self._last_obs, state, self._last_episode_starts, True, self._present_mask())[0]

    def _action_mask(self, observation: Any) -> Tensor | None:
        """The valid actions, if the observation says."""
        return None if self.action_mask_key is None else self.policy.action_mask(observation)  # type: ignore[operator]

    def _present_mask(self) -> Tensor | None:
        """The valid actions where the environments stand."""
        if self._masks_from_env and self.env is not None:
            return self._checked_for(self.env).action_masks()
        return self._action_mask(self._last_obs)

    def _tidy(self, observation: Any) -> Any:
        """An observation of the environment's own space, as one of the model's."""
        if self._original_spaces is None or observation is self._last_obs:
            return observation
        if observation is getattr(tidy.tidy_wrapper(self.env), "latest_observation", None):
            return observation
        return tidy.tidy_observation(observation, self._original_spaces[0])

    @cached_property
    def _actor(self) -> Actor:
        return Actor(self.observation_space)

    @property
    def _acting_mode(self) -> Mode:
        """gSDE keeps its noise outside the policy's modules."""
        return False if self.use_sde else self.compile

    def _start_acting(self, callback: BaseCallback) -> bool:
        """At a rollout's start. Returns whether a callback or a subclass may look on, or edit the model."""
        has_callback = not is_untouched(callback, ConvertCallback) or callback.callback is not None  # type: ignore[attr-defined]
        has_user_hooks = has_callback or not are_library_code(type(self))
        self._expect(is_alone=not has_user_hooks)
        return has_user_hooks

    def _expect(self, is_alone: bool) -> None:
        self._actor.expect(is_alone)
        if self._constraints is not None:
            self._constraints.expect(is_alone)

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        """The agent's choice at the last observation. Any mask is among its columns, as ``action_masks``."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        mode, mask = self._acting_mode, self._present_mask()
        agent, module = agent or self._agent(), self._acting_module()
        choice = self._actor(agent, module, mode, self.device, self._last_obs, state, is_first, mask)
        if mask is not None:
            choice.columns["action_masks"] = mask
        return choice

    def _step_env(self, env: VecEnv, actions: np.ndarray) -> Any:
        """From here until ``_is_mid_step`` is cleared, the model does not know where the environments are."""
        if self._interruption.is_pending:
            raise KeyboardInterrupt
        start, self._is_mid_step = time.perf_counter(), True
        outcome = self._checked_for(env).step(actions)
        self._seconds["env"] += time.perf_counter() - start
        return outcome

    def _observed(
        self, state: State | None, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, infos: Any
    ) -> State | None:
        """The agent's state once it has seen what ``actions`` led to from the last observation."""
        if not (state and self._agent().observes):
            return state
        following = with_finals(new_obs, infos)
        return self.policy.observe(state, self._last_obs, actions, rewards, following)  # type: ignore[operator]
