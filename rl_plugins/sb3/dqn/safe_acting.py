"""Keeping a ``GPBoundedDQN``'s actions and targets to what is safe."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_plugins._observations import count_observations
from rl_plugins.modules import Agent
from rl_plugins.modules.agents.values import EnsembleAgent, SafeAgent, ShieldedAgent
from rl_plugins.modules.safety_critic import Verdict
from rl_plugins.sb3.common.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.dqn import gp_feeding

# A violation earns the safety head extra updates over the next steps; fewer after the first violations.
_UPDATES_PER_VIOLATION, _FULLY_PAID, _MOST_PER_STEP = 300, 20, 16


def default_rule(has_threshold: bool, has_costs: bool) -> str:
    """Whoever names a limit and no ``act`` wants it kept. For costs, the shield does that best."""
    return "safe" if has_threshold else "shield" if has_costs else "mean"


def check_safe_rule(model: Any) -> None:
    if model.act == "shield" and not model._has_head:
        raise ValueError("act='shield' needs a safety head, which only a model built with it has trained.")
    if model.safety_threshold is not None:
        model.reward_model.require_action_bounds()
    elif model.cost_key is None:
        raise ValueError(
            "act='safe' needs safety_threshold, the lowest reward that counts as safe, or a cost_key."
        )


def refresh_head(model: Any) -> None:
    """Retrain a stale safety head before it is used. That of an export was fresh when it was copied."""
    if model.act != "safe" and not torch.compiler.is_exporting() and model._critic.is_stale:
        model._head_training.retrain(model)


def verdict(model: Any, raw: Any, shape: Any, mask: Tensor | None, exploring: bool = False) -> Verdict:
    refresh_head(model)
    return model._critic(raw, shape, mask, look_ahead=model.act != "safe", exploring=exploring)


def make_safe(model: Any, ensemble: EnsembleAgent, to_raw: Callable[[Any], Any] | None = None) -> Agent:
    def bounds(observation: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        return model.reward_model.action_bounds(raw(observation), model.beta, shape)

    def judge(observation: Any, mask: Tensor | None, exploring: bool) -> Verdict:
        return verdict(model, raw(observation), [count_observations(observation)], mask, exploring)

    check_safe_rule(model)
    raw = to_raw or partial(gp_feeding.as_raw, model)
    agent: Agent = ensemble
    epsilon = 1.0 if model.num_timesteps < model.learning_starts else model.exploration_rate
    if model.safety_threshold is not None:
        agent, epsilon = SafeAgent(ensemble, bounds, model.safety_threshold, epsilon, model.probe), 0.0
    if model.cost_key is None:
        return agent
    is_one_step = model.act == "safe"
    return ShieldedAgent(agent, judge, epsilon, is_one_step, is_one_step and model.probe)


def next_mask(model: Any, following: Any, rows: np.ndarray, envs: np.ndarray) -> Tensor | None:
    """The valid actions where some stored steps led. A terminal state may have none."""
    if model._stores_masks:
        return torch.from_numpy(model.replay_buffer.next_action_masks[rows, envs])
    return None if model._mask_key is None else following[model._mask_key].bool()


def allowed_after(model: Any, buffer: IndexedReplayBuffer, rows: np.ndarray, envs: np.ndarray) -> Any:
    shape = torch.Size(rows.shape)
    following = gp_feeding.raw_tensors(model, buffer.observations_at(rows, envs, True), shape)
    mask = next_mask(model, following, rows, envs)
    if model.cost_key is not None:
        mask = verdict(model, following, shape, mask).allowed
    if (threshold := model.safety_threshold) is None:
        return mask
    return model.reward_model.allowed_actions(following, model.beta, threshold, shape, mask)


def note_cost(model: Any, buffer: Any) -> None:
    """Count the newest step's violations, and give the safety head the updates that are due."""
    violated = buffer.costs[buffer.pos - 1] > np.float32(model.cost_limit)
    model._safety_log.note_step(violated, buffer.dones[buffer.pos - 1])
    if model._has_head:
        share = _FULLY_PAID / max(model._safety_log.violations, _FULLY_PAID)
        model._owed_updates += int(violated.sum() * share * _UPDATES_PER_VIOLATION)
        model._owed_updates -= (due := min(model._owed_updates, _MOST_PER_STEP * model.n_envs))
        model._head_training.run(model, due)


def train_head_on_log(model: Any, n_steps: int) -> None:
    model._head_training.run(model, min(n_steps, _FULLY_PAID * _UPDATES_PER_VIOLATION))
