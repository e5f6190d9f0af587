"""A model, as its recipe sees it. Every read goes to the model, so whatever is done to that takes effect."""

from operator import attrgetter
from typing import Any

from torch.optim import Optimizer

from rl_plugins.modules import Agent


def _of_model(name: str) -> Any:
    return property(attrgetter(f"model.{name}"), lambda view, value: setattr(view.model, name, value))


class RunView:
    """The recipe's ``Problem`` and ``Progress``, which SB3 keeps under other names."""

    def __init__(self, model: Any) -> None:
        self.model = model

    observation_space, action_space = _of_model("observation_space"), _of_model("action_space")
    n_envs, device, has_masks = _of_model("n_envs"), _of_model("device"), _of_model("_expects_masks")
    steps, vector_steps, updates = _of_model("num_timesteps"), _of_model("_n_calls"), _of_model("_n_updates")
    remaining, epsilon = _of_model("_current_progress_remaining"), _of_model("exploration_rate")


class NetworksView:
    """The policy's networks. Where the model has its own name for one, as ``q_net``, that one trains."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        own = self.model.__dict__
        return own[name] if name in own else getattr(own["policy"], name)

    @property
    def optimizer(self) -> Optimizer:
        return self.model.policy.optimizer

    @property
    def agent(self) -> Agent:
        return self.model.policy.agent

    def set_training_mode(self, mode: bool) -> None:
        self.model.policy.set_training_mode(mode)
