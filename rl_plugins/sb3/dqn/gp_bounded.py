"""DQN with bounds on Q, from a Gaussian process over rewards."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import Tensor

from rl_plugins import functional
from rl_plugins._observations import count_observations
from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.bounds import BOUNDS, head_rewards, require_beta
from rl_plugins.modules import Agent, CostModel, RewardModel, SafetyCritic
from rl_plugins.sb3.common.acting import Choice
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.columns import Column
from rl_plugins.sb3.common.datasets import from_arrays
from rl_plugins.sb3.common.export import ExportedPolicy
from rl_plugins.sb3.common.offline import store_log
from rl_plugins.sb3.common.policy import Observation, State
from rl_plugins.sb3.common.replay_buffers import Draw, IndexedReplayBuffer
from rl_plugins.sb3.common.settings import FINITE, NUMBER, setting
from rl_plugins.sb3.dqn import gp_feeding, safe_acting
from rl_plugins.sb3.dqn.costs import SafetyLog, read_costs
from rl_plugins.sb3.dqn.ensemble import EnsembleDQN
from rl_plugins.sb3.dqn.ensemble_policies import SAFE_RULES
from rl_plugins.sb3.dqn.gp_arguments import gp_arguments
from rl_plugins.sb3.dqn.head_training import HeadTraining

_FALLING_RATE = LinearSchedule(2e-3, 1e-5, 1.0)
_NO_COSTS = "cost_limit needs cost_key, which says where info holds the cost."


class GPBoundedDQN(EnsembleDQN):
    """Three Q functions, trained on μ - βσ, on the reward, and on μ + βσ of a reward GP.

    The bounds cover uncertainty about the reward, not the network's own error. Where the environment sets
    ``info["reward_observed"]`` to false, the reward is ignored and μ stands in.

    Args:
        beta: the bounds' half-width in standard deviations.
        act: the head to act on: ``"mean"`` (middle), ``"optimistic"`` (upper) or ``"pessimistic"`` (lower).
            ``"safe"`` keeps to actions whose lower reward bound reaches ``safety_threshold``: it takes the
            middle head's best, or with probability ε the one with the widest reward interval.
            With a ``cost_key``, ``"safe"`` keeps to actions whose upper cost bound is within ``cost_limit``,
            and ``"shield"`` to those after which every later cost can be.
            By default it is ``"safe"`` given a ``safety_threshold``, else ``"shield"`` given a ``cost_key``,
            a ``cost_limit`` or ``safety_kwargs``, and else ``"mean"``.
        safety_threshold: in the environment's reward units.
        probe: where the safe actions have little left to teach, ``"safe"`` explores one that is safe at half
            of ``beta``. That takes a known risk. Without it, the safe set can stop growing for good.
        cost_key: where ``info`` holds each step's cost, which gets a GP of its own. ``"shield"`` reads
            ``"cost"`` by default.
        cost_limit: a step is a violation if its cost exceeds this, by default 0. After a change, a shield
            retrains its head on the replay buffer before it next acts.
        safety_kwargs: for the shield's ``SafetyCritic``: ``reserve``, ``n_members``, ``hidden``.
        n_members: bootstrapped members for each of the three heads.
        prior_scale: by default 0 for one member, and ``"auto"`` for several.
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
    probe: bool = setting()
    cost_key: str | None = setting(fixed=True)
    cost_limit: float = setting(FINITE, on_change="_require_costs")
    safety_kwargs: dict[str, Any] = setting(fixed=True)
    gp_inputs: str = setting(fixed=True)
    gp_features: Callable[[Any], Tensor] | None = setting(fixed=True)
    gp_kwargs: dict[str, Any] = setting(fixed=True)
    _reads_candidates: bool  # false only in an older file

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        beta: float = 2.0,
        act: str | None = None,
        safety_threshold: float | None = None,
        probe: bool = False,
        cost_key: str | None = None,
        cost_limit: float | None = None,
        safety_kwargs: dict[str, Any] | None = None,
        n_members: int = 1,
        prior_scale: float | str | None = None,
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
        if act is None:
            has_costs = cost_key is not None or cost_limit is not None or bool(safety_kwargs)
            act = safe_acting.default_rule(safety_threshold is not None, has_costs)
        if probe and act != "safe":
            raise ValueError("probe is only used by act='safe'.")
        if safety_threshold is not None and act != "safe":
            raise ValueError("safety_threshold is only used by act='safe'.")
        if safety_kwargs and act != "shield":
            raise ValueError("safety_kwargs are only used by act='shield'.")
        if cost_key is None and act == "shield":
            cost_key = "cost"
        if cost_limit is None:
            cost_limit = 0.0
        elif cost_key is None:
            raise ValueError(_NO_COSTS)
        if prior_scale is None:
            prior_scale = "auto" if n_members > 1 else 0.0
        if mask_probability is None:
            mask_probability = 0.5 if n_members > 1 else 1.0
        gp_kwargs, safety_kwargs = gp_kwargs or {}, safety_kwargs or {}
        self._has_head, self._owed_updates, self._safety_log = act == "shield", 0, SafetyLog()
        self.kappa, self._reads_candidates = 0.0, True
        super().__init__(**pass_on(GPBoundedDQN, locals()), **kwargs)

    def _setup_model(self) -> None:
        self._check_setup()
        require_beta(self.beta)
        state_dim, options = gp_arguments(self)
        n_actions = int(self.action_space.n)  # type: ignore[attr-defined]
        self.reward_model = RewardModel(state_dim, n_actions, inputs=self.gp_inputs, **options)
        self.safety_critic: Any = None
        if self.cost_key is not None:
            self.set_random_seed(self.seed)  # the head is built before SB3 does this
            costs = CostModel(state_dim, n_actions, limit=self.cost_limit, **options)
            self.safety_critic = SafetyCritic(costs, look_ahead=self._has_head, **self.safety_kwargs)
        if self.act in SAFE_RULES:
            safe_acting.check_safe_rule(self)
        super()._setup_model()
        self._head_training: Any = HeadTraining(self.safety_critic) if self._has_head else None
        self._pass_on_rule()

    def _require_costs(self, _limit: float) -> None:
        if self.cost_key is None:
            raise ValueError(_NO_COSTS)

    def _pass_on_rule(self) -> None:
        super()._pass_on_rule()
        vars(self.policy)["make_safe"] = partial(safe_acting.make_safe, self)  # a copied policy has lost it

    def _check_options(self) -> dict[str, Any]:
        own = {"reads_terminal": self.gp_inputs == "next_state", "fills_rewards": True, "keeps_finals": True}
        return super()._check_options() | own

    @property
    def _critic(self) -> SafetyCritic:
        """``safety_critic``, on the model's present settings."""
        if (critic := self.safety_critic) is None:
            raise ValueError("This model has no cost_key, and so knows no costs.")
        vars(critic.costs).update(limit=self.cost_limit, beta=self.beta)
        return critic

    # Learning from steps

    def _declare_columns(self, buffer: IndexedReplayBuffer) -> None:
        if self.cost_key is not None:
            buffer.declare(costs=Column(None, np.float32, value=partial(read_costs, self.cost_key)))
        super()._declare_columns(buffer)
        if self.reward_model.gp.n_observations == 0:  # a new model, given an old buffer
            buffer.n_unread = buffer.size()
        gp_feeding.teach_gps(self, buffer)

    def _on_stored(self, infos: list[dict[str, Any]]) -> None:
        start, buffer = time.perf_counter(), self._own_buffer()
        gp_feeding.teach_gps_if_due(self, buffer)
        if self.cost_key is not None:
            safe_acting.note_cost(self, buffer)
        self._seconds["optimizing"] += time.perf_counter() - start

    def _prepare_buffer(self, resets: bool) -> None:
        super()._prepare_buffer(resets)
        if resets:
            self._safety_log.spoilt.clear()

    def _end_learn(self) -> None:
        gp_feeding.teach_gps(self, self.replay_buffer)

    def _log_extras(self) -> dict[str, str]:
        return super()._log_extras() | ({} if self.cost_key is None else {"costs": self.cost_key})

    def _start_offline(self, gradient_steps: int) -> None:
        super()._start_offline(gradient_steps)
        gp_feeding.teach_gps(self, self.replay_buffer)
        for model in [self.reward_model, *([] if self.cost_key is None else [self._critic.costs])]:
            model.gp.flush()  # no more steps will come

    def start_from(
        self,
        observations: Observation,
        actions: Any,
        rewards: Any,
        next_observations: Observation,
        costs: Any = None,
        terminated: Any = None,
    ) -> "GPBoundedDQN":
        """Learn from a log of steps, such as known-safe ones, before acting. Returns the model.

        Each argument has a row for each step, in any order and in the environment's own units. The steps
        go into the replay buffer, the GPs learn them, and any safety head trains on them.
        """
        if (costs is None) != (self.cost_key is None):
            raise ValueError("A log needs costs if the model has a cost_key, and only then.")
        terminated = np.zeros(np.shape(actions), bool) if terminated is None else terminated
        log = {"observations": observations, "actions": actions, "rewards": rewards}
        log |= {"next_observations": next_observations, "terminated": terminated}
        store_log(self, from_arrays(self, log if costs is None else {**log, "costs": costs}))
        gp_feeding.teach_gps(self, self.replay_buffer)
        if self._has_head:
            safe_acting.train_head_on_log(self, np.size(actions))
        return self

    # Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` updates, each on a new sample, and as many of any safety head."""
        super().train(gradient_steps, batch_size)
        if self._has_head:
            with self._timed("optimizing"):
                self._head_training.run(self, gradient_steps)

    def _loss_parts(self) -> dict[str, Any]:
        return {**super()._loss_parts(), "is_restricted": self.act in SAFE_RULES}

    @staticmethod
    def _build_loss(is_restricted: bool, **parts: Any) -> Any:  # type: ignore[override]
        loss = EnsembleDQN._build_loss(**parts)
        if is_restricted:  # or Q would lead the agent to a shortcut that it may not take, and leave it there
            loss.set_keys(action_mask="safe_actions")
        return loss

    def _batch_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        gp_feeding.teach_gps_if_due(self, buffer)  # the user may have added steps
        index = (draw.rows, draw.envs)
        mean, std = self.reward_model.gp.predict(
            gp_feeding.inputs_at(self, self.reward_model, buffer, *index)
        )
        reward, observed = (torch.from_numpy(x[index]) for x in (buffer.rewards, buffer.reward_observed))
        bounds = functional.bounded_rewards(mean.float(), std.float(), self.beta, reward, observed)
        if self._vec_normalize_env is not None:
            bounds = torch.from_numpy(self._vec_normalize_env.normalize_reward(bounds.numpy())).float()
        entries = super()._batch_entries(buffer, draw)
        entries["bootstrap_mask"] = np.tile(entries["bootstrap_mask"], self.heads_per_member)
        if self.act in SAFE_RULES:
            entries["next", "safe_actions"] = safe_acting.allowed_after(self, buffer, *draw.last)
        steps = bounds[:, 0] if draw.step_weights is None else bounds
        return {**entries, ("next", "reward"): head_rewards(steps, draw.step_weights, self.n_members)}

    # Acting

    def export(self, vec_normalize: Any = None) -> ExportedPolicy:
        """As ``DQN.export``. Safe acting takes its GPs and its head along."""
        if self.act == "shield":
            safe_acting.refresh_head(self)
        return super().export(vec_normalize)

    def _unexported(self) -> list[Any]:
        if self.act not in SAFE_RULES:
            return [self.reward_model, self.safety_critic]
        return [self.reward_model] if self.safety_threshold is None else []

    def _exported_agent(self, raw_observation: Any) -> Agent:
        return self._agent_judging(raw_observation)

    def _agent_judging(self, raw_observation: Any) -> Agent:
        """The agent, for an observation that is known as it was before ``VecNormalize``."""
        self._pass_on_rule()
        return self.policy._agent_with(partial(safe_acting.make_safe, self, to_raw=lambda _: raw_observation))

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        if agent is None and self.act in SAFE_RULES and self._vec_normalize_env is not None:
            agent = self._agent_judging(gp_feeding.raw_tensors(self, self._last_original_obs, (self.n_envs,)))
        return super()._act(state, is_first, agent)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        """Safe acting has no random warm-up."""
        if self.act not in SAFE_RULES:
            return super()._sample_action(learning_starts, *args, **kwargs)
        actions = super()._sample_action(0, *args, **kwargs)
        columns = self._last_columns or self._act(None, None).columns  # predict() drops them
        self._safety_log.set_sizes.extend(columns["n_safe"].tolist())
        return actions

    def _draw_explorers(self, n: int) -> list[int]:
        """Safe acting does its own exploring: a uniformly random action could be anything."""
        return [] if self.act in SAFE_RULES else super()._draw_explorers(n)

    # Asking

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
        return self._bounds_of(self.reward_model, observation)

    def cost_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """``(lower, upper)`` of each action's immediate cost, each ``[n_obs, n_actions]``."""
        return self._bounds_of(self._critic.costs, observation)

    def _bounds_of(self, model: RewardModel, observation: Observation) -> tuple[np.ndarray, ...]:
        raw = gp_feeding.as_raw(self, self._as_tensors(observation))
        shape = torch.Size([count_observations(raw)])
        return tuple(bound.numpy() for bound in model.action_bounds(raw, self.beta, shape))

    def safety_values(self, observation: Observation) -> np.ndarray:
        """Each action's margin or, with a shield, the worst margin to come: ``[n_obs, n_actions]``.

        A margin is 1 for the safest cost so far, and negative for a violation.
        """
        raw = gp_feeding.as_raw(self, self._as_tensors(observation))
        return safe_acting.verdict(self, raw, [count_observations(raw)], None).values.numpy()

    def action_probability_bounds(self, observation: Observation) -> tuple[np.ndarray, ...]:
        """The least and greatest probability of each action, for a softmax agent with Q within the bounds."""
        lower, _, upper = map(torch.from_numpy, self.q_bounds(observation))
        if (mask := self._action_mask(self._as_tensors(observation))) is not None:
            lower, upper = mask_scores(lower, mask.cpu()), mask_scores(upper, mask.cpu())
        return tuple(bound.numpy() for bound in functional.action_probability_bounds(lower, upper))

    # Logs and files

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        gp_feeding.teach_gps(self, self.replay_buffer)
        self._record("gp", _figures(self.reward_model.gp))
        self._record("safety", self._safety_log.set_figures())
        if self.cost_key is not None:
            self._record("cost_gp", _figures(self._critic.costs.gp))
            self._record("safety", self._safety_log.episode_figures())
        if self._has_head:
            self._record(
                "safety", {"reserve": float(self._critic.reserve), "error": float(self._critic.error)}
            )

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        gp_feeding.teach_gps(self, vars(self).get("replay_buffer"))
        return super().get_parameters()

    def save_replay_buffer(self, path: Any) -> None:
        gp_feeding.teach_gps(self, self.replay_buffer)
        super().save_replay_buffer(path)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "safety_critic", "_head_training"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        costs = ["safety_critic"] * (self.cost_key is not None)
        head = ["_head_training.target", "_head_training.optimizer"] * self._has_head
        return [*state_dicts, "reward_model.gp", *costs, *head], variables


def _figures(gp: Any) -> dict[str, float]:
    return {
        "observations": gp.n_observations,
        "inducing_points": int(gp.n_inducing),
        "noise_std": float(gp.likelihood.noise.detach().sqrt() * gp.reward_scale[1]),
        "coverage": gp.coverage,
        "widening": gp.widening,
    }
