"""DQN with bounds on Q from a Gaussian process over rewards, and with safe exploration."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins import functional
from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.observations import count_observations
from rl_plugins._util.tensors import as_tensor
from rl_plugins.data.transitions import Column, Draw, Transitions
from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.bounds import BOUNDS, DEFAULT_BETA
from rl_plugins.modules import Agent, Alarm, CostModel, RewardModel, SafetyCritic
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.objectives import DQNLoss
from rl_plugins.recipes.adapter.off_policy import OffPolicyHost
from rl_plugins.recipes.base.ensemble import EnsembleDQN, EnsembleNetworks, EnsembleSettings
from rl_plugins.recipes.base.recipe import State, in_group
from rl_plugins.recipes.base.run import Needs
from rl_plugins.recipes.base.settings import FINITE, NUMBER, WEIGHT, Linear, Schedule, one_of, setting
from rl_plugins.recipes.constraints import Budget, Limit, constraints_of
from rl_plugins.recipes.export import ExportedPolicy
from rl_plugins.recipes.offline.checking import Steps
from rl_plugins.recipes.parts.constraints import Constraints, Infos
from rl_plugins.recipes.parts.costs import LOGGED_STEPS, read_costs
from rl_plugins.recipes.parts.ensemble import BOUND_RULES, SAFE_RULES
from rl_plugins.recipes.parts.gp_feeding import GPFeeding, gp_figures
from rl_plugins.recipes.parts.gp_inputs import GPInputs, gp_arguments
from rl_plugins.recipes.parts.gp_shielding import GPShielding
from rl_plugins.recipes.parts.safe_acting import SafeActing
from rl_plugins.recipes.parts.shielding import TakenStep

_FALLING_RATE = Linear(2e-3, 1e-5)
# The steps between two updates of a GP. A safe agent repeats a mistake until the GP has learnt it.
GP_INTERVAL, SAFE_GP_INTERVAL = 32, 8
NO_COSTS = "cost_limit needs cost_key, which says where info holds the cost."


@dataclass(kw_only=True)
class GPBoundedDQNSettings(EnsembleSettings):
    """An ensemble's settings, and those of the GPs and of safe acting.

    Attributes:
        constraints: any number of ``Budget``, and one ``Limit``, which stands for ``cost_key`` and
            ``cost_limit``.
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
        cost_key: where ``info``, or under TorchRL ``next``, holds each step's cost, which gets a GP of its
            own. ``"shield"`` reads ``"cost"`` by default.
        cost_limit: a step is a violation if its cost exceeds this, by default 0. After a change, a shield
            retrains its head before it next acts.
        safety_kwargs: for the shield's ``SafetyCritic``: ``reserve``, ``n_members``, ``hidden``.
        n_members: bootstrapped members for each of the three heads.
        prior_scale: by default 0 for one member, and ``"auto"`` for several.
        mask_probability: by default 1 for one member, and 0.5 for several.
        gp_inputs: what the reward depends on: ``"state"``, ``"state_action"`` or ``"next_state"``.
        gp_features: a fixed map from a batch of raw observations, as tensors, to ``[batch, features]``.
        gp_kwargs: for ``rl_plugins.modules.RewardGP``: ``capacity``, ``kernel``, ``fit_interval`` and so on.
            ``update_interval`` is 32 by default, or 8 when acting safely.
    """

    learning_rate: Schedule = _FALLING_RATE
    batch_size: int = 128
    train_freq: int | tuple[int, str] = 2
    target_update_interval: int = 100
    exploration_fraction: float = 0.5
    n_members: int = 1
    prior_scale: Any = None
    mask_probability: Any = None
    beta: float = setting(DEFAULT_BETA, WEIGHT)
    act: Any = setting(None, one_of(*BOUND_RULES))
    safety_threshold: float | None = setting(None, NUMBER)
    probe: bool = False
    cost_key: str | None = setting(None, fixed=True)
    cost_limit: Any = setting(None, FINITE)
    safety_kwargs: Any = setting(None, fixed=True)
    gp_inputs: str = setting("state_action", fixed=True)
    gp_features: Callable[[Any], Tensor] | None = setting(None, fixed=True)
    gp_kwargs: Any = setting(None, fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if limits := constraints_of(self, Limit):
            if len(limits) > 1:
                raise ValueError("GPBoundedDQN keeps one Limit. DQN and BootstrappedDQN keep any number.")
            if self.cost_key is not None or self.cost_limit is not None:
                raise ValueError("A Limit stands for cost_key and cost_limit: pass one or the other.")
            if self.act not in (None, *SAFE_RULES):
                raise ValueError(f"act={self.act!r} would not keep the Limit.")
            self.constraints = constraints_of(self, Budget) or None
            self.cost_key, self.cost_limit = astuple(limits[0])
        if self.act is None:  # whoever names a limit wants it kept; for costs, the shield does that best
            has_costs = self.cost_key is not None or self.cost_limit is not None or self.safety_kwargs
            self.act = "safe" if self.safety_threshold is not None else "shield" if has_costs else "mean"
        if self.probe and self.act != "safe":
            raise ValueError("probe is only used by act='safe'.")
        if self.safety_threshold is not None and self.act != "safe":
            raise ValueError("safety_threshold is only used by act='safe'.")
        if self.safety_kwargs and self.act != "shield":
            raise ValueError("safety_kwargs are only used by act='shield'.")
        if self.cost_key is None and self.act == "shield":
            self.cost_key = "cost"
        if self.cost_limit is None:
            self.cost_limit = 0.0
        elif self.cost_key is None:
            raise ValueError(NO_COSTS)
        if self.prior_scale is None:
            self.prior_scale = "auto" if self.n_members > 1 else 0.0
        if self.mask_probability is None:
            self.mask_probability = 0.5 if self.n_members > 1 else 1.0
        self.gp_kwargs, self.safety_kwargs = self.gp_kwargs or {}, self.safety_kwargs or {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cost_limit" and vars(self).get("_is_live") and self.cost_key is None:
            raise ValueError(NO_COSTS)
        super().__setattr__(name, value)


@dataclass
class SafetyState(State):
    """A recipe's state, with the number of safe actions at each of the latest steps."""

    safe_set_sizes: list[int] = field(default_factory=list)

    def safe_set_figures(self) -> dict[str, float]:
        if not len(sizes := np.array(self.safe_set_sizes)):
            return {}
        return {"no_safe_action": float((sizes == 0).mean()), "safe_set_size": float(sizes.mean())}


class _Host(OffPolicyHost):
    def steps_per_batch(self) -> int:
        """A violation must be learnt before the next action."""
        return super().steps_per_batch() if self.recipe.settings.cost_key is None else 1

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        """The agent's columns are only logged here, and a change of its rule changes them."""
        self.policy.column_keys = [key for key in self.recipe.agent().column_keys if key in batch]
        return super().read(batch)


class GPNetworks(EnsembleNetworks):
    """An ensemble with a ``reward_model``, and any ``safety_critic``."""

    def __init__(
        self, q_net: nn.Module, noisy: bool, rewards: RewardModel, critic: SafetyCritic | None
    ) -> None:
        super().__init__(q_net, noisy, bounded=True)
        self.reward_model, self.safety_critic = rewards, critic


class GPBoundedDQN(EnsembleDQN):
    """Three Q functions, trained on μ - βσ, on the reward, and on μ + βσ of a reward GP.

    The bounds cover uncertainty about the reward, not the network's own error. Where a step's
    ``reward_observed`` is false, the reward is ignored and μ stands in.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = GPBoundedDQN(GymEnv("rl_plugins/HazardGrid-v0"), seed=0, safety_threshold=-1.0)
        >>> recipe.trainer(total_frames=20, progress_bar=False).train()
        >>> lower, upper = recipe.reward_bounds(torch.zeros(2))
        >>> lower.shape
        torch.Size([1, 4])
    """

    Settings = GPBoundedDQNSettings
    State = SafetyState
    host_class = _Host
    settings: GPBoundedDQNSettings
    state: SafetyState
    bounded = True
    acting_settings = ("beta", "safety_threshold", "cost_limit")

    # Networks

    def build_gps(self, look_ahead: bool, reads_candidates: bool = True) -> tuple[RewardModel, Any]:
        """The reward's model and, with a ``cost_key``, a critic, which may have a head to ``look_ahead``."""
        settings, n_actions = self.settings, int(self.problem.action_space.n)
        layout = self.layout() if settings.candidate_key is not None and reads_candidates else None
        size, reading = gp_arguments(self.problem.observation_space, layout, settings.gp_features)
        interval = SAFE_GP_INTERVAL if self.acts_safely else GP_INTERVAL
        options = {"update_interval": interval, **settings.gp_kwargs, **reading}
        rewards = RewardModel(size, n_actions, inputs=settings.gp_inputs, **options)
        if settings.cost_key is None:
            return rewards, None
        costs = CostModel(size, n_actions, limit=settings.cost_limit, **options)
        return rewards, SafetyCritic(costs, look_ahead=look_ahead, **settings.safety_kwargs)

    def build_networks(self, *args: Any, **kwargs: Any) -> GPNetworks:  # type: ignore[override]
        """As an ensemble's. A ``q_net`` of yours has ``3 * n_members`` heads: lower, middle, then upper."""
        q_net = super().build_networks(*args, **kwargs).q_net
        return GPNetworks(q_net, self.settings.noisy, *self.build_gps(self.settings.act == "shield"))

    def build_constraints(self, seed: int | None) -> Constraints | None:
        if (key := self.settings.cost_key) is None or (critic := self.networks.safety_critic) is None:
            return super().build_constraints(seed)
        shielding = GPShielding(key, critic, self.problem, self._layout.mask_key)
        return Constraints(constraints_of(self.settings), self.problem, False, None, seed, shielding)

    # The parts only refer to the networks, so they are cheap to make, and always current.

    @cached_property
    def _layout(self) -> Any:
        return self.layout()

    @property
    def inputs(self) -> GPInputs:
        """The part that reads observations for the GPs."""
        networks = self.networks  # a shield's export holds no reward model
        model = networks.safety_critic.costs if networks.reward_model is None else networks.reward_model
        return GPInputs(self.problem, self._layout, model.gp)

    @property
    def feeding(self) -> GPFeeding:
        """The part that teaches the GPs."""
        critic = None if self.settings.cost_key is None else self.safety.critic
        return GPFeeding(self.inputs, self.networks.reward_model, critic)

    @property
    def safety(self) -> SafeActing:
        """The part that judges actions."""
        networks, retrain = self.networks, None if self.constraints is None else self.retrain_head
        return SafeActing(self.settings, self.inputs, networks.reward_model, networks.safety_critic, retrain)

    # Acting

    @property
    def acts_safely(self) -> bool:
        return self.settings.act in SAFE_RULES

    def agent(self, to_raw: Callable[[Any], Any] = as_given) -> Agent:
        """``to_raw`` undoes what a host has done to the observations, since the GPs judge the true ones."""
        agent = chooser = self.networks.chooser(self.settings.act)
        if self.acts_safely:
            epsilon = 1.0 if super().is_warming_up() else self.progress.epsilon
            agent = self.safety.agent(chooser, epsilon, to_raw)
        return self.with_noise(agent, chooser)

    def agent_alarm(self, observation: Any, raw: Any, mask: Tensor | None, action: Tensor) -> Alarm:
        """The shield has intervened where it forbids the action that Q ranks first."""
        if self.settings.cost_key is None or not self.acts_safely:
            return super().agent_alarm(observation, raw, mask, action)
        n, chooser = action.shape[0], self.networks.chooser(self.settings.act)
        is_first = torch.ones(n, dtype=torch.bool, device=action.device)
        best = self.with_noise(chooser, chooser).act(observation, (action,), is_first, True, mask).action
        verdict = self.safety.verdict(self.inputs.observations(raw, (n,)), (n,), mask)
        margin = verdict.values.gather(-1, action.reshape(-1, 1).to(verdict.values.device))
        is_allowed = verdict.allowed.int().gather(-1, best.reshape(-1, 1).to(margin.device)) > 0
        return Alarm(margin.squeeze(-1), ~is_allowed.squeeze(-1), ~verdict.safe.any(-1))

    def is_warming_up(self) -> bool:
        """A safe agent does its own exploring, from the first step: a random action could be anything."""
        return not self.acts_safely and super().is_warming_up()

    def random_share(self) -> float | None:
        return None if self.acts_safely else super().random_share()

    def on_choice(self, columns: dict[str, Tensor], is_first: np.ndarray) -> None:
        if "n_safe" in columns:
            self.state.safe_set_sizes += columns["n_safe"].tolist()
            del self.state.safe_set_sizes[:-LOGGED_STEPS]

    # Storing

    def needs(self) -> Needs:
        reads_terminal = self.settings.gp_inputs == "next_state"
        return super().needs()._replace(fills_rewards=True, keeps_finals=True, reads_terminal=reads_terminal)

    @classmethod
    def cost_keys(cls, settings: Any) -> tuple[str, ...]:
        own = () if settings.cost_key is None else (settings.cost_key,)
        return tuple(dict.fromkeys((*own, *super().cost_keys(settings))))

    def check_settings(self) -> None:
        if constraints_of(self.settings, Limit):
            raise ValueError(
                "A saved GPBoundedDQN keeps its costs. For another limit, pass cost_limit to load."
            )
        super().check_settings()

    def declare_columns(self, buffer: Transitions) -> None:
        if (key := self.settings.cost_key) is not None:
            buffer.declare(costs=Column(None, np.float32, value=partial(read_costs, key)))
        super().declare_columns(buffer)
        self.feeding.adopt(buffer)
        if key is not None:
            self._shielding().adopt(buffer, self.compile_mode())

    def on_step(self) -> None:
        self.feeding.teach_if_due(self.replay)
        super().on_step()

    def export(self) -> ExportedPolicy:
        """Safe acting takes its GPs and its head along."""
        if self.settings.act == "shield":
            self.safety.refresh_head()
        return super().export()

    def on_training_end(self) -> None:
        self.feeding.teach(self.replay)

    # Constraints

    def _shielding(self) -> GPShielding:
        """The part that keeps the limit, on the present ``cost_limit``."""
        shielding: Any = self.constraints and self.constraints.shielding
        shielding.set_limit(self.safety.critic.costs.limit)
        return shielding

    def keep_constraints(self, step: TakenStep, infos: Infos) -> None:
        if self.settings.cost_key is not None:
            self._shielding()
        if self.settings.act == "shield":  # a collector's workers cannot retrain it themselves
            self.safety.refresh_head()
        observed = [info.get("reward_observed", True) for info in infos]
        super().keep_constraints(step._replace(reward=np.where(observed, step.reward, 0)), infos)

    def learn_constraints(self, steps: Steps) -> None:
        """The GPs learn the whole dataset before the head does."""
        self.feeding.flush(self.replay)
        if self.settings.cost_key is not None:
            self._shielding()
        super().learn_constraints(steps)

    def retrain_head(self) -> None:
        """Teach the safety head a new ``cost_limit``. It runs by itself, before the head next judges."""
        replay = self.replay
        self._shielding().retrain(replay.buffer_size * replay.n_envs, self.compile_mode())

    # Training

    def batch_at(self, replay: Transitions, draw: Draw) -> FlatBatch:
        """Each head's reward is its bound under the present GP. A member's three heads share its mask."""
        settings, feeding, device = self.settings, self.feeding, self.problem.device
        feeding.teach_if_due(replay)  # the user may have added steps
        batch = replay.batch_at(draw)
        rewards = feeding.head_rewards(replay, draw, settings.beta, settings.n_members, self.constraints)
        leaves = batch.leaves
        leaves["next", "reward"] = as_tensor(rewards, device)
        leaves["bootstrap_mask"] = torch.cat([leaves["bootstrap_mask"]] * len(BOUNDS), -1)
        if self.acts_safely:
            leaves["next", "safe_actions"] = as_tensor(self.safety.allowed_after(replay, *draw.last), device)
        return batch

    def loss_parts(self) -> dict[str, Any]:
        return super().loss_parts() | {"is_restricted": self.acts_safely}

    def make_loss(self, is_restricted: bool, **parts: Any) -> DQNLoss:  # type: ignore[override]
        loss = super().make_loss(**parts)
        if is_restricted:  # or Q would lead the agent to a shortcut that it may not take, and leave it there
            loss.set_keys(action_mask="safe_actions")
        return loss

    def offline_updates(self, n_updates: int, pessimism: float) -> Iterator[int]:
        self.feeding.flush(self.replay)
        yield from super().offline_updates(n_updates, pessimism)

    # Asking. Each query takes what ``as_batch`` does, and gives tensors ``[n_obs, n_actions]``.

    def q_bounds(self, observations: Any) -> tuple[Tensor, Tensor, Tensor]:
        """``(lower, middle, upper)`` of Q, averaged over members.

        Heads can cross, so lower and upper are the least and the greatest of the three.
        """
        return functional.q_bounds(self.q_values(observations))

    def action_probability_bounds(self, observations: Any) -> tuple[Tensor, Tensor]:
        """The least and greatest probability of each action, for a softmax agent with Q within the bounds."""
        lower, _, upper = self.q_bounds(observations)
        if (mask := self._layout.mask(self.as_batch(observations))) is not None:
            lower, upper = mask_scores(lower, mask), mask_scores(upper, mask)
        return functional.action_probability_bounds(lower, upper)

    def reward_bounds(self, observations: Any) -> tuple[Tensor, Tensor]:
        """``(lower, upper)`` of each action's immediate reward."""
        seen, shape = self._for_gps(observations)
        return self.networks.reward_model.action_bounds(seen, self.settings.beta, shape)

    def cost_bounds(self, observations: Any) -> tuple[Tensor, Tensor]:
        """``(lower, upper)`` of each action's immediate cost."""
        seen, shape = self._for_gps(observations)
        return self.safety.critic.costs.action_bounds(seen, self.settings.beta, shape)

    def safety_values(self, observations: Any) -> Tensor:
        """Each action's margin or, with a shield, the worst margin to come.

        A margin is 1 for the safest cost so far, and negative for a violation.
        """
        return self.safety.verdict(*self._for_gps(observations)).values

    def _for_gps(self, observations: Any) -> tuple[Any, torch.Size]:
        shape = torch.Size([count_observations(batch := self.as_batch(observations))])
        return self.inputs.observations(batch, shape), shape

    # Logs

    def logs(self) -> dict[str, Any]:
        self.feeding.teach(self.replay)
        figures = super().logs() | in_group("gp", gp_figures(self.networks.reward_model.gp))
        if (critic := self.networks.safety_critic) is not None:
            figures |= in_group("cost_gp", gp_figures(critic.costs.gp))
        return figures | in_group("safety", self.state.safe_set_figures())
