"""Teaching the GPs each stored step once, and reading the rewards' bounds from them."""

from typing import Any

import torch
from torch import Tensor

from rl_plugins.data.reward_bounds import posterior_bounds
from rl_plugins.data.transitions import Draw, Transitions
from rl_plugins.functional.bounds import head_rewards
from rl_plugins.modules import RewardGP, RewardModel, SafetyCritic
from rl_plugins.recipes.parts.constraints import Constraints
from rl_plugins.recipes.parts.gp_inputs import GPInputs


class GPFeeding:
    """Feeds ``rewards`` the observed rewards, and any ``critic`` the buffer's ``costs``."""

    def __init__(self, inputs: GPInputs, rewards: RewardModel, critic: SafetyCritic | None) -> None:
        self.inputs, self.rewards, self.critic = inputs, rewards, critic

    def adopt(self, replay: Transitions) -> None:
        """A GP that has seen nothing learns all of a buffer that it is given."""
        if self.rewards.gp.n_observations == 0:
            replay.n_unread = replay.size()
        self.teach(replay)

    def teach(self, replay: Any) -> None:
        """Hand over the steps that the GPs have not seen."""
        if not replay.n_unread:
            return
        inputs = self.inputs
        rows, envs = index = replay.read_new_steps()
        if len(rows) and self.critic is not None:
            seen = inputs.inputs_at(self.critic.costs, replay, *index)
            self.critic.observe(seen, inputs.tensor(replay.costs[index]))
        if (observed := replay.reward_observed[index]).any():
            index = rows[observed], envs[observed]
            seen = inputs.inputs_at(self.rewards, replay, *index)
            self.rewards.gp.observe(seen, inputs.tensor(replay.rewards[index]))

    def teach_if_due(self, replay: Transitions) -> None:
        """Steps that would only wait for the GP's ``update_interval`` stay unread, which is much cheaper."""
        gp = self.rewards.gp
        n_pending = replay.n_unread * replay.n_envs + int(gp.n_waiting)
        if self.critic is not None or n_pending >= min(gp.update_interval, replay.buffer_size):
            self.teach(replay)

    def flush(self, replay: Transitions) -> None:
        """Learn every step now, without waiting for more."""
        self.teach(replay)
        self.rewards.gp.flush()
        if self.critic is not None:
            self.critic.costs.gp.flush()

    def head_rewards(
        self, replay: Transitions, draw: Draw, beta: float, n_members: int, constraints: Constraints | None
    ) -> Tensor:
        """μ - βσ, the reward and μ + βσ of the drawn steps, as ``[batch, 3 * n_members]`` on the CPU.

        All three are priced by any budgets of ``constraints``.
        """
        index = (draw.rows, draw.envs)
        seen = self.inputs.inputs_at(self.rewards, replay, *index)
        reward, observed = (torch.from_numpy(x[index]) for x in (replay.rewards, replay.reward_observed))
        bounds = posterior_bounds(self.rewards.gp, seen, beta, reward, observed)
        priced = constraints and constraints.rewards_at(replay, draw, bounds.movedim(-1, 0).numpy())
        if priced is not None:
            bounds = torch.from_numpy(priced).movedim(0, -1)
        if replay.normalizer is not None:
            bounds = torch.from_numpy(replay.normalizer.normalize_reward(bounds.numpy())).float()
        return head_rewards(
            bounds[:, 0] if draw.step_weights is None else bounds, draw.step_weights, n_members
        )


def gp_figures(gp: RewardGP) -> dict[str, float]:
    return {
        "observations": gp.n_observations,
        "inducing_points": int(gp.n_inducing),
        "noise_std": float(gp.likelihood.noise.detach().sqrt() * gp.reward_scale[1]),
        "coverage": gp.coverage,
        "widening": gp.widening,
    }
