"""Proximal Option-Critic (Klissarov et al. 2017): PPO within each option, with a deliberation cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.distributions import Distribution

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.data.rollouts import Rollout, sequences
from rl_plugins.functional.acting import mask_logits
from rl_plugins.functional.option_critic import option_policy, padded
from rl_plugins.objectives import ProximalOptionCriticLoss
from rl_plugins.objectives.base.networks import LiveNetwork, plain
from rl_plugins.recipes.base.settings import Linear, Schedule
from rl_plugins.recipes.option_critic import OptionRecipe, OptionSettings
from rl_plugins.recipes.ppo import PPO, PPOSettings


@dataclass(kw_only=True)
class ProximalOptionCriticSettings(OptionSettings, PPOSettings):
    """PPO's settings, and those of the options.

    Attributes:
        learning_rate: the default's fall steadies the final policy.
    """

    learning_rate: Schedule = Linear(1e-3, 1e-5)
    batch_size: int = 256
    n_options: int = 2
    exploration_final_eps: float = 0.1


class ProximalOptionCritic(OptionRecipe, PPO):  # type: ignore[misc]
    """``OptionCritic``'s networks and acting, trained by ``PPO.update``. Q(s, ω) takes the place of V(s).

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> recipe = ProximalOptionCritic(GymEnv("Pendulum-v1"), seed=0, n_steps=16, n_epochs=2)
        >>> recipe.trainer(total_frames=16, progress_bar=False).train()
        >>> recipe.option_names
        ['learned 0', 'learned 1']
    """

    Settings = ProximalOptionCriticSettings
    settings: ProximalOptionCriticSettings
    rollout_size, takes_constraints = 2048, False

    def loss_parts(self) -> dict[str, Any]:
        return self.option_parts() | self.clipping_options()

    def make_loss(self, network: Any, inputs: Any, outputs: Any, **options: Any) -> Any:  # type: ignore[override]
        return ProximalOptionCriticLoss(LiveNetwork(network, inputs, outputs), **options)

    def loss_coefficients(self) -> dict[str, float]:
        own = super().loss_coefficients()
        if "clip_value" in own:  # it is given in the rewards' units
            own["clip_value"] /= float(self.reward_unit())
        return own

    def update(self) -> dict[str, float]:
        with self.measuring_rollout():
            return super().update()

    def rollout_with_advantages(self) -> Rollout:
        """The returns are computed once for each rollout, so there is no target network."""
        steps = self.loss.add_advantages(as_tensordict(self.rollout_steps()))
        return self.replay.with_advantages(steps.exclude(*self.networks.head_keys))

    def minibatches(self, rollout: Rollout, size: int | None) -> Iterator[FlatBatch]:
        steps = rollout.steps()
        if (memory := self.networks.memory) is not None:
            yield from sequences(steps, size, memory.sequence_length)
            return
        flat = {key: leaf.flatten(0, 1) for key, leaf in steps.leaves.items()}
        order = torch.randperm(len(flat["is_init"])).to(self.problem.device)
        for rows in order.split(size or len(order)):
            yield FlatBatch({key: leaf[rows] for key, leaf in flat.items()}, (len(rows),))

    def distributions(self, steps: TensorDictBase) -> Sequence[Distribution]:
        """The policies of the options that acted."""
        networks, n = self.networks, self.networks.n_states
        _, _, policies, *scale = networks.network(*(plain(steps.get(x, None)) for x in networks.input_keys))
        policies = padded(mask_logits(policies, steps.get("action_mask", None)), n)
        scales = padded(scale[0], n, 1) if scale else None
        return [option_policy(policies, steps["option"], scales, networks.action_sizes)]
