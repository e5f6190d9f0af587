"""A module that keeps any discrete policy to safe actions."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch.nn.functional import one_hot
from torchrl.data import Categorical, OneHot, TensorSpec

from rl_plugins._util.gradients import without_gradients
from rl_plugins._util.observations import ObservationKey, as_keys, read_observation
from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional import masked_argmax
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.agents.adapter import Adapter, is_exploring, sibling
from rl_plugins.modules.graph_checks import checked_scores
from rl_plugins.modules.safety.critic import SafetyCritic


class Shield(Adapter):
    """Goes after a policy, and replaces its action unless ``critic`` allows it.

    It keeps the policy's own choice as ``proposed_action``, which is what an on-policy loss must train on.
    ``n_safe`` is the number of safe actions. With none, the least bad is taken. It raises on an observation
    that is not finite, and while the critic is stale.

    Args:
        scores_key: the policy's ``[*, actions]`` values or logits, by which to choose a replacement. By
            default the safest action is taken.
        observation_key: one entry, or a list of those that make up an observation.
        action_mask_key: the boolean mask of valid actions. By default, ``action_mask`` if it is there.
    """

    @plain_arguments
    def __init__(
        self,
        spec: TensorSpec,
        critic: SafetyCritic,
        *,
        scores_key: NestedKey | None = None,
        observation_key: ObservationKey = "observation",
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
    ) -> None:
        if type(spec) not in (OneHot, Categorical):
            raise TypeError(
                f"Shield needs one discrete action (a OneHot or Categorical spec), got {type(spec).__name__}."
            )
        super().__init__(spec, action_key, action_mask_key)
        self._require_actions(critic.costs.require_action_bounds())
        self.critic, self.scores_key, self.observation_key = critic, scores_key, observation_key
        read = (*as_keys(observation_key), action_key, scores_key, action_mask_key)
        self.in_keys = list(dict.fromkeys(key for key in read if key is not None))
        self.out_keys = [action_key, *(sibling(action_key, name) for name in ("proposed_action", "n_safe"))]

    @without_gradients
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        proposed = tensordict[self.action_key]
        is_proposed = (proposed if self._one_hot else one_hot(proposed.long(), self._n_actions)).bool()
        observation = read_observation(tensordict, self.observation_key)
        mask = self._read_mask(tensordict)
        verdict = self.critic(observation, is_proposed.shape[:-1], mask, exploring=is_exploring())
        scores = verdict.values if self.scores_key is None else tensordict[self.scores_key]
        require_shape(self.scores_key, scores, is_proposed.shape)
        scores = checked_scores(scores, mask)
        action = masked_argmax(torch.where(is_proposed, torch.inf, scores), verdict.allowed)
        _, proposed_key, count_key = self.out_keys
        tensordict.set(proposed_key, proposed).set(count_key, verdict.safe.sum(-1))
        return self._write_action(tensordict, action)
