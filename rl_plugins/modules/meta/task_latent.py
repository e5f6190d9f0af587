"""Acting on a belief about the task, under TorchRL's collectors."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import TensorDictPrimer

from rl_plugins.modules.agents.belief import BayesAdaptiveAgent, PosteriorSamplingAgent
from rl_plugins.modules.agents.trial_primer import PolicyLink, TrialPrimer
from rl_plugins.modules.meta.belief_encoder import as_encoder
from rl_plugins.modules.meta.step_predictor import StepPredictor
from rl_plugins.modules.meta.trial_encoders import TrialEncoder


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
        predictor: the one that the loss trains, for deployment. With it, the belief follows a change of task,
            and ``task_surprise`` is written too.
    """

    def __init__(
        self,
        encoder: nn.Module,
        *,
        prior_episodes: int = 1,
        context_episodes: int | None = None,
        sample: bool = True,
        latent_key: NestedKey = "task_latent",
        predictor: StepPredictor | None = None,
    ) -> None:
        if prior_episodes < 1 or (context_episodes is not None and context_episodes < 1):
            raise ValueError(
                f"prior_episodes and context_episodes must be positive: {prior_episodes}, {context_episodes}."
            )
        super().__init__()
        self.encoder, self.predictor = as_encoder(encoder), predictor
        self.prior_episodes, self.context_episodes, self.sample = prior_episodes, context_episodes, sample
        self.latent_key, self.link = latent_key, PolicyLink()
        self.in_keys = ["trial_episode", "is_init", "task_belief", latent_key]
        self.out_keys = ["task_belief", latent_key, "is_context", *_surprise_keys(predictor)]

    @property
    def agent(self) -> PosteriorSamplingAgent:
        return PosteriorSamplingAgent(self.encoder, predictor=self.predictor)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that adds each transition to the belief, and keeps that from episode to episode."""
        return TrialPrimer(self, ["task_belief", self.latent_key], self.agent)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.link.acting = self
        episode, is_init, belief, latent = _read_trial(self, tensordict)
        informed = torch.where(episode < self.prior_episodes, 0, belief)
        latent = self.agent.episode_latent((informed, latent), is_init[..., 0], not self.sample)
        is_context = episode < (self.context_episodes or torch.inf)
        return _written(self, tensordict, belief, latent, is_context)


class TaskBelief(TensorDictModuleBase):
    """Writes ``task_latent`` at every step: the mean and standard deviation of z, given the trial so far.

    It is VariBAD's form of ``TaskLatent``, and needs the same of the environment. Put it first.

    Args:
        encoder: the one that the loss trains.
        predictor: as for ``TaskLatent``.
    """

    def __init__(
        self,
        encoder: TrialEncoder,
        *,
        latent_key: NestedKey = "task_latent",
        predictor: StepPredictor | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.predictor = encoder, predictor
        self.latent_key, self.link = latent_key, PolicyLink()
        self.in_keys = ["trial_episode", "is_init", "task_belief"]
        self.out_keys = ["task_belief", latent_key, *_surprise_keys(predictor)]

    @property
    def agent(self) -> BayesAdaptiveAgent:
        return BayesAdaptiveAgent(self.encoder, predictor=self.predictor)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that adds each transition to the belief, and keeps that from episode to episode."""
        return TrialPrimer(self, ["task_belief"], self.agent)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.link.acting = self
        belief = _read_trial(self, tensordict)[2]
        return _written(self, tensordict, belief, self.agent.latent(belief))


def _surprise_keys(predictor: StepPredictor | None) -> list[NestedKey]:
    return [] if predictor is None else ["task_surprise"]


def _written(
    module: TaskLatent | TaskBelief, data: TensorDictBase, belief: Tensor, *others: Tensor
) -> TensorDictBase:
    """``data``, with the module's outputs."""
    surprise = [] if module.predictor is None else [module.agent.surprise((belief,)).unsqueeze(-1)]
    for key, value in zip(module.out_keys, (belief, *others, *surprise), strict=True):
        data.set(key, value)
    return data


def _read_trial(module: TensorDictModuleBase, data: TensorDictBase) -> tuple[Tensor, ...]:
    """The module's inputs, with the belief cleared where a trial starts."""
    if missing := [key for key in module.in_keys if key not in data.keys(True, True)]:
        raise KeyError(
            f"{type(module).__name__} needs {missing}. Wrap the Gymnasium environment in TaskCycle, and "
            "append InitTracker() and make_tensordict_primer() to the TorchRL one."
        )
    episode, is_init, belief, *others = (data[key] for key in module.in_keys)
    return episode, is_init, torch.where(is_init & (episode == 0), 0, belief), *others
