"""DQN with bounds on Q, from a Gaussian process over rewards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import Tensor

from rl_plugins import functional
from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.bounds import BOUNDS, head_rewards, require_beta
from rl_plugins.modules import Agent, RewardModel
from rl_plugins.modules.agents.values import EnsembleAgent, SafeAgent
from rl_plugins.modules.reward_model import RAW_IMAGE_ERROR, looks_like_image
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.extractors import build_extractor
from rl_plugins.sb3.common.policy import Features, Observation
from rl_plugins.sb3.common.replay_buffers import Draw, IndexedReplayBuffer
from rl_plugins.sb3.common.settings import NUMBER, setting
from rl_plugins.sb3.common.tensors import count_observations, observation_tensors
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN

_FALLING_RATE = LinearSchedule(2e-3, 1e-5, 1.0)


class GPBoundedDQN(EnsembleDQN):
    """Three Q functions, trained on μ - βσ, on the reward, and on μ + βσ of a reward GP.

    The bounds cover uncertainty about the reward, not the network's own error. Where the environment sets
    ``info["reward_observed"]`` to false, the reward is ignored and μ stands in.

    Args:
        beta: the bounds' half-width in standard deviations.
        act: the head to act on: ``"mean"`` (middle), ``"optimistic"`` (upper) or ``"pessimistic"`` (lower).
            ``"safe"`` keeps to actions whose lower reward bound reaches ``safety_threshold``: it takes the
            middle head's best, or with probability ε the one with the widest reward interval.
        safety_threshold: in the environment's reward units.
        n_members: bootstrapped members for each of the three heads.
        prior_scale: by default 0 for one member, and 5 for several.
        mask_probability: by default 1 for one member, and 0.5 for several.
        gp_inputs: what the reward depends on: ``"state"``, ``"state_action"`` or ``"next_state"``.
        gp_features: a fixed map from a batch of raw observations, as CPU tensors, to ``[batch, features]``.
        gp_kwargs: for ``rl_plugins.modules.RewardGP``: ``capacity``, ``kernel``, ``fit_interval`` and so on.
        **kwargs: any other argument of ``DQN``.
    """

    _name = "GPBoundedDQN"
    heads_per_member = len(BOUNDS)
    beta: float = setting()
    safety_threshold: float | None = setting(NUMBER)
    gp_inputs: str = setting(fixed=True)
    gp_features: Callable[[Any], Tensor] | None = setting(fixed=True)
    gp_kwargs: dict[str, Any] = setting(fixed=True)

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        beta: float = 2.0,
        act: str = "mean",
        safety_threshold: float | None = None,
        n_members: int = 1,
        prior_scale: float | None = None,
        mask_probability: float | None = None,
        gp_inputs: str = "state_action",
        gp_features: Callable[[Any], Tensor] | None = None,
        gp_kwargs: dict[str, Any] | None = None,
        buffer_size: int = 100_000,
        batch_size: int = 128,
        train_freq: int | tuple[int, str] = 2,
        target_update_interval: int = 100,
        loss_function: str = "l2",
        exploration_fraction: float = 0.5,
        **kwargs: Any,
    ) -> None:
        if safety_threshold is not None and act != "safe":
            raise ValueError("safety_threshold is only used by act='safe'.")
        if prior_scale is None:
            prior_scale = 5.0 if n_members > 1 else 0.0
        if mask_probability is None:
            mask_probability = 0.5 if n_members > 1 else 1.0
        gp_kwargs = gp_kwargs or {}
        self.kappa, self._normalized_observations = 0.0, False
        super().__init__(**pass_on(GPBoundedDQN, locals()), **kwargs)

    def _setup_model(self) -> None:
        self._check_setup()
        require_beta(self.beta)
        features = self.gp_features or self._flattener()
        with torch.no_grad():
            example = features(self._raw_tensors(create_empty_array(self.observation_space), (1,)))
        if not isinstance(example, Tensor) or example.ndim != 2:
            raise ValueError("gp_features must map a batch of observations to a tensor [batch, features].")
        self.reward_model = RewardModel(
            example.shape[1],
            int(self.action_space.n),  # type: ignore[attr-defined]
            inputs=self.gp_inputs,
            features=features,
            # A safe agent repeats a mistake until the GP has heard of it.
            **{"update_interval": 8 if self.act == "safe" else 32, **self.gp_kwargs},
        )
        if self.act == "safe":
            self._require_threshold()
            self.reward_model.require_action_bounds()
        super()._setup_model()
        self._pass_on_rule()

    def _pass_on_rule(self) -> None:
        super()._pass_on_rule()
        vars(self.policy)["make_safe"] = self._make_safe  # a copied policy has lost it

    def _check_options(self) -> dict[str, Any]:
        own = {"reads_terminal": self.gp_inputs == "next_state", "fills_rewards": True}
        return super()._check_options() | own

    def _flattener(self) -> Features:
        space = self.observation_space
        parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
        if any(looks_like_image(len(part.shape or ()), part.dtype == np.uint8) for part in parts):
            raise ValueError(RAW_IMAGE_ERROR)
        kind = CombinedExtractor if isinstance(space, spaces.Dict) else FlattenExtractor
        return Features(space, build_extractor(kind, space, {}), False)

    def _raw_tensors(self, observation: Any, shape: tuple[int, ...]) -> Any:
        return observation_tensors(observation, self.observation_space, shape, "cpu")

    def _gp_inputs_at(self, buffer: IndexedReplayBuffer, rows: np.ndarray, envs: np.ndarray) -> Tensor:
        """The GP sees what the environment gave, whatever ``VecNormalize`` makes of it."""
        actions = torch.from_numpy(buffer.actions[rows, envs])
        shape = actions.shape[:-1]
        state = self._raw_tensors(buffer.observations_at(rows, envs, self.gp_inputs == "next_state"), shape)
        return self.reward_model.inputs(state, actions, state, shape)

    def _teach_gp(self, buffer: Any) -> None:
        rows, envs = buffer.read_new_rewards()
        if len(rows):
            rewards = torch.from_numpy(buffer.rewards[rows, envs])
            self.reward_model.gp.observe(self._gp_inputs_at(buffer, rows, envs), rewards)

    def _declare_columns(self, buffer: IndexedReplayBuffer) -> None:
        super()._declare_columns(buffer)
        if self.reward_model.gp.n_observations == 0:  # a new model, given an old buffer
            buffer.n_unread = buffer.size()
        self._teach_gp(buffer)

    def _on_stored(self, infos: list[dict[str, Any]]) -> None:
        with self._timed("optimizing"):
            self._teach_gp(self._own_buffer())
        self._normalized_observations = bool(self._vec_normalize_env and self._vec_normalize_env.norm_obs)

    def _batch_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        if buffer.n_unread:  # added by the user, not by collection
            self._teach_gp(buffer)
        index = (draw.rows, draw.envs)
        mean, std = self.reward_model.gp.predict(self._gp_inputs_at(buffer, *index))
        reward, observed = (torch.from_numpy(x[index]) for x in (buffer.rewards, buffer.reward_observed))
        bounds = functional.bounded_rewards(mean.float(), std.float(), self.beta, reward, observed)
        if self._vec_normalize_env is not None:
            bounds = torch.from_numpy(self._vec_normalize_env.normalize_reward(bounds.numpy())).float()
        entries = super()._batch_entries(buffer, draw)
        entries["bootstrap_mask"] = np.tile(entries["bootstrap_mask"], self.heads_per_member)
        steps = bounds[:, 0] if draw.step_weights is None else bounds
        return {**entries, ("next", "reward"): head_rewards(steps, draw.step_weights, self.n_members)}

    def _require_threshold(self) -> float:
        if self.safety_threshold is None:
            raise ValueError("act='safe' needs safety_threshold, the lowest reward that counts as safe.")
        return self.safety_threshold

    def _make_safe(self, ensemble: EnsembleAgent) -> Agent:
        epsilon = 1.0 if self.num_timesteps < self.learning_starts else self.exploration_rate
        return SafeAgent(ensemble, self._reward_bounds, self._require_threshold(), epsilon)

    def _exported_agent(self, raw_observation: Any) -> Agent:
        def bounds(_normalized: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
            return self.reward_model.action_bounds(raw_observation, self.beta, shape)

        self._pass_on_rule()
        return self.policy._agent_with(lambda inner: SafeAgent(inner, bounds, self._require_threshold(), 0.0))

    def _reward_bounds(self, observation: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        raw = self._raw_tensors(observation, shape)
        if self._vec_normalize_env is not None:
            arrays = {key: x.numpy() for key, x in raw.items()} if isinstance(raw, dict) else raw.numpy()
            raw = self._raw_tensors(self._vec_normalize_env.unnormalize_obs(arrays), shape)
        elif self._normalized_observations:
            raise ValueError(
                "This model trained on normalized observations: load it with its VecNormalize env."
            )
        return self.reward_model.action_bounds(raw, self.beta, shape)

    def _warm_up_action(self) -> np.ndarray:
        if self.act != "safe":
            return super()._warm_up_action()
        return self._predict_at_last(None)[0]

    def _explore(self, actions: np.ndarray, chosen: Sequence[int], mask: Tensor | None) -> np.ndarray:
        """Safe acting does its own exploring: a uniformly random action could be anything."""
        return actions if self.act == "safe" else super()._explore(actions, chosen, mask)

    def _as_tensors(self, observation: Observation) -> Any:
        return self.policy.obs_to_tensor(self._tidy(observation))[0]

    @torch.no_grad()
    def q_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, middle, upper)``, each ``[n_obs, n_actions]``, averaged over members.

        Heads can cross, so lower and upper are the least and the greatest of the three.
        """
        self.policy.set_training_mode(False)
        values = self.q_net(self._as_tensors(observation))
        return tuple(bound.cpu().numpy() for bound in functional.q_bounds(values))

    def reward_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, upper)`` of each action's immediate reward, each ``[n_obs, n_actions]``."""
        tensors = self._as_tensors(observation)
        shape = torch.Size([count_observations(tensors)])
        return tuple(bound.numpy() for bound in self._reward_bounds(tensors, shape))

    def action_probability_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """The least and greatest probability of each action, for a softmax agent with Q within the bounds."""
        lower, _, upper = map(torch.from_numpy, self.q_bounds(observation))
        if (mask := self._action_mask(self._as_tensors(observation))) is not None:
            lower, upper = mask_scores(lower, mask.cpu()), mask_scores(upper, mask.cpu())
        return tuple(bound.numpy() for bound in functional.action_probability_bounds(lower, upper))

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        gp = self.reward_model.gp
        self.logger.record("gp/observations", gp.n_observations)
        self.logger.record("gp/inducing_points", int(gp.n_inducing))
        self.logger.record("gp/noise_std", float(gp.likelihood.noise.detach().sqrt() * gp.reward_scale[1]))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "reward_model.gp"], variables
