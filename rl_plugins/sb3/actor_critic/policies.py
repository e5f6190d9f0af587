"""SB3's actor-critic policies, with a state-dependent σ as an option, and as TorchRL's losses see them."""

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
from torch import Tensor, nn
from torch.distributions import Categorical

from rl_plugins.functional import pick
from rl_plugins.functional.acting import draw_index
from rl_plugins.functional.policy_gradient import categorical_entropy
from rl_plugins.objectives._networks import plain
from rl_plugins.sb3.common.policy import set_mode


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


class MlpPolicy(ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``. With ``state_dependent_std``, a layer beside the mean's adds to log σ."""

    def __init__(self, *args: Any, state_dependent_std: bool = False, **kwargs: Any) -> None:
        self.state_dependent_std = state_dependent_std
        super().__init__(*args, **kwargs)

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
        return {**super()._get_constructor_parameters(), "state_dependent_std": self.state_dependent_std}


class CnnPolicy(MlpPolicy, ActorCriticCnnPolicy):
    """For images."""


class MultiInputPolicy(MlpPolicy, MultiInputActorCriticPolicy):
    """For Dict observations."""


class PolicyView(TensorDictModuleBase):
    """Any ``ActorCriticPolicy`` as both the actor and the critic of a loss, for batches of one dimension."""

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
        values, log_prob, entropy = self.policy.evaluate_actions(
            plain(tensordict.get("observation")), tensordict.get("action")
        )
        return values.flatten(), log_prob, entropy
