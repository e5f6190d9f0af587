"""SB3's actor-critic policies, with a state-dependent σ as an option, and as TorchRL's losses see them."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    Distribution,
)
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.type_aliases import Schedule
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, distributions, nn
from torch.distributions import Categorical
from torchrl.modules.distributions.utils import has_analytic_kl

from rl_plugins._util.observations import count_observations
from rl_plugins.functional import pick
from rl_plugins.functional.acting import draw_index
from rl_plugins.functional.policy_gradient import categorical_entropy
from rl_plugins.objectives.base.networks import plain
from rl_plugins.sb3.common.acting import forget_last_pass
from rl_plugins.sb3.common.env.masks import as_mask, check_mask_key, mask_in, masking, valid_mask
from rl_plugins.sb3.common.extractors import make_extractor
from rl_plugins.sb3.common.policy import SavablePolicy, set_mode

_UNMASKED = nullcontext()
COLUMNS = ("values", "log_probs")  # what an ``ActorCriticPolicy`` returns after the action


def within_masks(policy: Any, obs: Any, action_masks: Any = None) -> AbstractContextManager[None]:
    """Within this, ``policy`` obeys ``action_masks`` and any mask in its observation."""
    mask = policy.action_mask(obs)
    if action_masks is not None:
        if isinstance(action_masks, Tensor):
            action_masks = action_masks.cpu()
        given = as_mask(action_masks, policy.action_space, count_observations(obs)).to(policy.device)
        mask = given if mask is None else valid_mask(mask & given, policy.action_space)
    return _UNMASKED if mask is None else masking(policy, mask)


class _Categorical(CategoricalDistribution):
    """SB3's, from the same random numbers. Building torch's takes a fifth of a small policy's step."""

    def proba_distribution(self, action_logits: Tensor) -> "_Categorical":
        vars(self).pop("distribution", None)
        self.log_probs = action_logits.log_softmax(-1)
        return self

    @cached_property
    def distribution(self) -> Categorical:  # type: ignore[override]
        return Categorical(logits=self.log_probs)

    def sample(self) -> Tensor:
        if "distribution" in vars(self):  # someone may have changed it
            return super().sample()
        return draw_index(self.log_probs.exp())

    def log_prob(self, actions: Tensor) -> Tensor:
        if "distribution" in vars(self) or actions.shape != self.log_probs.shape[:-1]:
            return super().log_prob(actions)
        return pick(self.log_probs, actions.long())

    def entropy(self) -> Tensor:
        return super().entropy() if "distribution" in vars(self) else categorical_entropy(self.log_probs)


class MlpPolicy(SavablePolicy, ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``. With ``state_dependent_std``, a layer beside the mean's adds to log σ.

    Its methods take ``action_masks``, as those of sb3-contrib's maskable policies do.
    """

    action_mask_key: str | None = None
    action_mask = mask_in
    make_features_extractor = make_extractor

    def __init__(
        self, *args: Any, state_dependent_std: bool = False, action_mask_key: str | None = None, **kwargs: Any
    ) -> None:
        self.state_dependent_std, self.action_mask_key = state_dependent_std, action_mask_key
        super().__init__(*args, **kwargs)
        check_mask_key(self.observation_space, self.action_space, action_mask_key)

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> Any:
        with within_masks(self, obs, action_masks):
            return super().forward(obs, deterministic)

    def get_distribution(self, obs: Any, action_masks: Any = None) -> Distribution:
        with within_masks(self, obs, action_masks):
            return super().get_distribution(obs)

    def evaluate_actions(self, obs: Any, actions: Tensor, action_masks: Any = None) -> Any:
        with within_masks(self, obs, action_masks):
            return super().evaluate_actions(obs, actions)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> Any:
        tensors = None if action_masks is None else self.obs_to_tensor(observation)[0]
        with _UNMASKED if tensors is None else within_masks(self, tensors, action_masks):
            return super().predict(observation, state, episode_start, deterministic)

    def _build(self, lr_schedule: Schedule) -> None:
        if type(self.action_dist) is CategoricalDistribution:
            self.action_dist = _Categorical(self.action_dist.action_dim)
        super()._build(lr_schedule)
        if self.state_dependent_std:
            if not isinstance(self.action_dist, DiagGaussianDistribution):
                raise ValueError("state_dependent_std needs a Box action space, and use_sde=False.")
            self.log_std_net = nn.Linear(self.mlp_extractor.latent_dim_pi, len(self.log_std), bias=False)
            nn.init.zeros_(self.log_std_net.weight)
            settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
            self.optimizer = self.optimizer_class(self.parameters(), **settings)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        if not self.state_dependent_std:
            return super()._get_action_dist_from_latent(latent_pi)
        log_std = self.log_std + self.log_std_net(latent_pi)
        return self.action_dist.proba_distribution(self.action_net(latent_pi), log_std)

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self, mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        additions = {name: getattr(self, name) for name in ("state_dependent_std", "action_mask_key")}
        return super()._get_constructor_parameters() | {name: x for name, x in additions.items() if x}


class CnnPolicy(MlpPolicy, ActorCriticCnnPolicy):
    """For images."""


class MultiInputPolicy(MlpPolicy, MultiInputActorCriticPolicy):
    """For Dict observations."""


class PolicyView(TensorDictModuleBase):
    """Any ``ActorCriticPolicy`` as both the actor and the critic of a loss."""

    in_keys = ["observation"]  # noqa: RUF012
    out_keys = ["state_value"]  # noqa: RUF012
    dist_sample_keys = ("action",)
    log_prob_keys = ("action_log_prob",)

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("state_value", self.policy.predict_values(plain(tensordict.get("observation"))))

    def evaluate_actions(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor, Tensor | None]:
        """Through the method that SB3 trains with, which is the one that custom policies override."""
        if tensordict.ndim == 1:
            inputs = (plain(tensordict.get("observation")), tensordict.get("action"))
            values, log_prob, entropy = self.policy.evaluate_actions(*inputs)
            return values.flatten(), log_prob, entropy
        found = evaluate_sequences(self.policy, tensordict)
        return tuple(None if x is None else x.reshape(tensordict.shape) for x in found)  # type: ignore[return-value]

    def distributions(self, steps: TensorDictBase) -> list[Any]:
        """The policy at ``steps``, as independent parts; none if torch knows no KL for a custom policy's."""
        forget_last_pass(self.policy)
        evaluate_sequences(self.policy, steps)
        found = getattr(getattr(self.policy, "action_dist", None), "distribution", None)
        parts: list[Any] = found if isinstance(found, list) else [found]
        is_known = all(isinstance(x, distributions.Distribution) and has_analytic_kl(x, x) for x in parts)
        return parts if is_known else []


def evaluate_sequences(policy: Any, steps: TensorDictBase) -> Any:
    """``evaluate_actions`` on ``[time, sequence]`` steps, with their masks and memory. Results are flat."""
    flat = steps.select("observation", "action", "action_masks", strict=False).reshape(-1)
    memory = [steps.get("memory"), steps.get("continues", None)] if "memory" in steps.keys() else []  # noqa: SIM118
    with masking(policy, flat.get("action_masks", None)):
        return policy.evaluate_actions(plain(flat.get("observation")), flat.get("action"), *memory)
