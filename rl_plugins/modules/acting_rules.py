"""Rules that turn action values into an action. Each follows the network in a ``TensorDictSequential``."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import TensorDictPrimer
from torchrl.modules import EGreedyModule

from rl_plugins.functional import anneal, masked_argmax, mean_plus_std, member_values, vote_scores
from rl_plugins.modules._acting import DiscreteActor, index_primer, is_exploring, read_carried, sibling
from rl_plugins.modules.q_networks import resample_noise


class EnsembleRule(DiscreteActor):
    """Reads ``[*, members, actions]`` values and takes the valid action with the best score."""

    def __init__(
        self,
        spec: TensorSpec,
        *,
        action_value_key: NestedKey = "action_value",
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(spec, action_key, action_mask_key)
        self.action_value_key = action_value_key
        self.in_keys = [action_value_key, *self._mask_keys]
        self.out_keys = [action_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = tensordict[self.action_value_key].detach()
        if values.ndim < tensordict.ndim + 2:
            raise ValueError(
                f"{self.action_value_key!r} has shape {tuple(values.shape)}; expected [*, members, actions]."
            )
        self._require_actions(values.shape[-1])
        return self._write_action(tensordict, self._choose(tensordict, values, self._read_mask(tensordict)))

    def _choose(self, data: TensorDictBase, values: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError


class MemberPerEpisode(EnsembleRule):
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
        self.is_init_key = is_init_key
        self.agent_shape = tuple(agent_shape)
        self._member_key = sibling(self.action_key, "member")
        self.in_keys = [*self.in_keys, self._member_key, is_init_key]
        self.out_keys = [*self.out_keys, self._member_key, unravel_key(("next", self._member_key))]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that makes an environment carry ``member``."""
        return index_primer(self._member_key, self.agent_shape)

    def _choose(self, data: TensorDictBase, values: Tensor, mask: Tensor | None) -> Tensor:
        member = read_carried(data, self._member_key)
        if is_exploring():
            scores, member = member_values(values, member, self._read_is_init(data, self.is_init_key, member))
        else:
            scores = vote_scores(values, mask)
        data.set(self._member_key, member).set(("next", self._member_key), member.clone())
        return masked_argmax(scores, mask)


class MajorityVote(EnsembleRule):
    """Takes the action that most members rank first. The mean value settles a tie."""

    def _choose(self, data: TensorDictBase, values: Tensor, mask: Tensor | None) -> Tensor:
        return masked_argmax(vote_scores(values, mask), mask)


class MeanPlusStd(EnsembleRule):
    """Maximizes mean + κ·std over members: optimistic for κ > 0, cautious for κ < 0."""

    kappa: Tensor

    def __init__(self, spec: TensorSpec, kappa: float = 0.0, **keys: Any) -> None:
        super().__init__(spec, **keys)
        self.register_buffer("kappa", torch.tensor(float(kappa)))

    def _choose(self, data: TensorDictBase, values: Tensor, mask: Tensor | None) -> Tensor:
        return masked_argmax(mean_plus_std(values, self.kappa), mask)


class ExponentialEGreedy(EGreedyModule):
    """TorchRL's ``EGreedyModule``, with ε falling by a constant factor per frame."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("frames", torch.tensor(0, device=self.eps.device))
        self.step(0)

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
