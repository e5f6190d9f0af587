"""Rules that turn action values into an action. Each follows the network in a ``TensorDictSequential``."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torch.nn.functional import one_hot
from torchrl.data import Categorical, OneHot, TensorSpec
from torchrl.modules import EGreedyModule

from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional import anneal, epsilon_greedy
from rl_plugins.functional.acting import valid_actions
from rl_plugins.modules.agents.adapter import Adapter, StatefulAdapter, find_mask_key, is_exploring
from rl_plugins.modules.agents.protocol import Agent, as_given
from rl_plugins.modules.agents.values import EnsembleAgent
from rl_plugins.modules.graph_checks import checked_scores
from rl_plugins.modules.values.q_networks import resample_noise


class EnsembleRule(Adapter):
    """Reads ``[*, members, actions]`` values and takes the valid action with the best score.

    The mask of valid actions is ``action_mask_key`` or, by default, ``action_mask`` if it is there.
    """

    def __init__(
        self,
        spec: TensorSpec,
        *,
        action_value_key: NestedKey = "action_value",
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
    ) -> None:
        if type(spec) not in (OneHot, Categorical):
            raise TypeError(
                f"{type(self).__name__} needs one discrete action (a OneHot or Categorical spec), got "
                f"{type(spec).__name__}. Discretize a continuous one, as with TorchRL's ActionDiscretizer."
            )
        super().__init__(spec, action_key, action_mask_key)
        self.action_value_key = action_value_key
        self.in_keys = [key for key in (action_value_key, action_mask_key) if key is not None]
        self.out_keys = [action_key]

    def _observation(self, data: TensorDictBase) -> Any:
        values = data[self.action_value_key]
        if values.ndim < data.ndim + 2:
            raise ValueError(
                f"{self.action_value_key!r} has shape {tuple(values.shape)}; expected [*, members, actions]."
            )
        self._require_actions(values.shape[-1])
        mask = self._read_mask(data)
        return checked_scores(values, None if mask is None else mask.unsqueeze(-2))


class MemberPerEpisode(EnsembleRule, StatefulAdapter):
    """Follows one random member for a whole episode, in each environment; in evaluation, the members vote.

    The member travels in the TensorDict, so the environment needs an ``InitTracker`` and this module's
    primer. A ``Collector`` adds both given ``auto_register_policy_transforms=True``.
    """

    def __init__(
        self,
        spec: TensorSpec,
        *,
        is_init_key: NestedKey = "is_init",
        agent_shape: Sequence[int] = (),
        **keys: Any,
    ) -> None:
        super().__init__(spec, **keys)
        self.is_init_key, self.agent_shape = is_init_key, tuple(agent_shape)
        self._declare_keys(self.action_value_key)
        self.out_keys = [self.action_key, *self._state_keys(), *self.out_keys[1:]]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        (key,) = self._state_keys()
        return tensordict.set(key, super().forward(tensordict)["next", key].clone())  # the one that acted

    def _agent(self) -> Agent:
        return EnsembleAgent(as_given, True, "vote")


class MajorityVote(EnsembleRule):
    """Takes the action that most members rank first. The mean value settles a tie."""

    def _agent(self) -> Agent:
        return EnsembleAgent(as_given, False, "vote")


class MeanPlusStd(EnsembleRule):
    """Maximizes mean + κ·std over members: optimistic for κ > 0, cautious for κ < 0."""

    def __init__(self, spec: TensorSpec, kappa: float = 0.0, **keys: Any) -> None:
        super().__init__(spec, **keys)
        self.kappa = nn.Buffer(torch.tensor(float(kappa)))

    def _agent(self) -> Agent:
        return EnsembleAgent(as_given, False, "mean", self.kappa)


class ExponentialEGreedy(EGreedyModule):
    """TorchRL's ``EGreedyModule``, with ε falling by a constant factor per frame.

    With one discrete action, it keeps to ``action_mask`` even if it is given no ``action_mask_key``.
    """

    @plain_arguments
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("frames", torch.tensor(0, device=self.eps.device))
        self.step(0)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        key = find_mask_key(tensordict, self.action_key, self.action_mask_key)
        kind = None if self.spec is None else type(self.spec[self.action_key])
        if key is None or kind not in (OneHot, Categorical) or not is_exploring():
            return super().forward(tensordict)
        # TorchRL would leave the mask in the spec, which the environment may share.
        mask, action = valid_actions(tensordict[key]), tensordict[self.action_key]
        scores = action if kind is OneHot else one_hot(action.reshape(mask.shape[:-1]).long(), mask.shape[-1])
        chosen = epsilon_greedy(scores.float(), self.eps, mask)
        chosen = one_hot(chosen, mask.shape[-1]) if kind is OneHot else chosen.reshape(action.shape)
        return tensordict.set(self.action_key, chosen.to(action.dtype))

    def step(self, frames: int = 1) -> None:
        self.frames += frames
        fraction = int(self.frames) / self.annealing_num_steps
        self.eps.fill_(anneal(float(self.eps_init), float(self.eps_end), fraction, "exponential"))


class FreshNoise(TensorDictModuleBase):
    """Runs ``actor`` with new noise in its ``NoisyLinear`` layers at every step."""

    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        self.in_keys = actor.in_keys
        self.out_keys = actor.out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_exploring():
            resample_noise(self.actor)
        return self.actor(tensordict)
