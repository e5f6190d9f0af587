"""Acting on a belief about the task, under TorchRL's collectors."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import TensorDictPrimer

from rl_plugins.modules.agents.adapter import StatePrimer
from rl_plugins.modules.agents.belief import BeliefAgent
from rl_plugins.modules.context_encoders import ContextEncoder


class TaskLatent(TensorDictModuleBase):
    """Draws ``task_latent`` at each episode's start, from what the trial has shown so far. Put it first.

    It reads ``trial_episode``, as ``rl_plugins.envs.TaskCycle`` writes it, and forgets everything when that
    is 0. The belief travels in the TensorDict as ``task_belief``: the environment needs an ``InitTracker``
    and this module's ``make_tensordict_primer()``, which a ``Collector`` adds given
    ``auto_register_policy_transforms=True``.

    Args:
        encoder: the one that the loss trains.
        prior_episodes: how many of a trial's episodes draw z from the prior.
        context_episodes: how many add to the belief; by default, all. ``is_context`` is false in the others.
        sample: whether z is drawn, which is how PEARL explores, or is the posterior's mean.
    """

    def __init__(
        self,
        encoder: ContextEncoder,
        *,
        prior_episodes: int = 1,
        context_episodes: int | None = None,
        sample: bool = True,
        latent_key: NestedKey = "task_latent",
    ) -> None:
        if prior_episodes < 1 or (context_episodes is not None and context_episodes < 1):
            raise ValueError(
                f"prior_episodes and context_episodes must be positive: {prior_episodes}, {context_episodes}."
            )
        super().__init__()
        self.encoder = encoder
        self.prior_episodes, self.context_episodes, self.sample = prior_episodes, context_episodes, sample
        self.latent_key = latent_key
        self.in_keys = ["trial_episode", "is_init", "task_belief", latent_key]
        self.out_keys = ["task_belief", latent_key, "is_context"]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that adds each transition to the belief, and keeps that from episode to episode."""
        return StatePrimer(BeliefAgent(self.encoder), ["task_belief", self.latent_key])

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if missing := [key for key in self.in_keys if key not in tensordict.keys(True, True)]:
            raise KeyError(
                f"TaskLatent needs {missing}. Wrap the Gymnasium environment in TaskCycle, and append "
                "InitTracker() and make_tensordict_primer() to the TorchRL one."
            )
        episode, is_init, belief, latent = (tensordict[key] for key in self.in_keys)
        belief = torch.where(is_init & (episode == 0), 0, belief)
        informed = torch.where(episode < self.prior_episodes, 0, belief)
        latent = BeliefAgent(self.encoder).episode_latent(
            (informed, latent), is_init[..., 0], not self.sample
        )
        is_context = episode < (self.context_episodes or torch.inf)
        for key, value in zip(self.out_keys, (belief, latent, is_context), strict=True):
            tensordict.set(key, value)
        return tensordict
