"""The TorchRL policy of ``OptionDQNLoss``."""

import math
from functools import partial
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.data import TensorSpec

from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.modules.agents.options import OptionValueAgent
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.modules.options.actor import OptionActor
from rl_plugins.modules.options.option import Frozen, Head, KeyedOutputs, Option, greedy_policy


class OptionDQNActor(OptionActor):
    """Chooses ε-greedily among given options, discovered ones and the actions, and follows its choice.

    It writes the action, ``option`` and ``option_switched``. An ``option`` past the last is an action that
    was chosen for one step. The environment needs what ``OptionCriticActor``'s does.

    Args:
        network: writes ``option_value``, ``[*, options + actions]``.
        spec: the environment's action spec, of one discrete action.
        eigenoptions: writes ``eigenoption_value``, ``[*, discovered options, actions]``.
        n_given: how many options the environment's ``GivenOptions`` holds.
        option_probability: the chance that exploring starts an option, and not an action.
        action_noise_probability: the chance of a random action within an option, if that is under ε.
        discovered_termination: the discovered options' β.
        eps_init: ε at the start. ``step`` moves it to ``eps_end`` over ``annealing_num_steps`` frames.
    """

    def __init__(
        self,
        network: TensorDictModuleBase,
        spec: TensorSpec,
        eigenoptions: TensorDictModuleBase | None = None,
        *,
        n_given: int = 0,
        option_probability: float = 0.9,
        action_noise_probability: float = 0.2,
        discovered_termination: float = 0.1,
        eps_init: float = 1.0,
        eps_end: float = 0.3,
        annealing_num_steps: int = 1000,
        action_mask_key: NestedKey | None = None,
    ) -> None:
        chances = (option_probability, action_noise_probability, discovered_termination)
        if not all(0 <= chance <= 1 for chance in chances):
            raise ValueError(
                "option_probability, action_noise_probability and discovered_termination must be in [0, 1]."
            )
        super().__init__(network, spec, "action", action_mask_key, eps_init, eps_end, annealing_num_steps)
        if self.continuous or self.action_sizes is not None:
            raise TypeError("OptionDQNActor needs one discrete action.")
        self.eigenoptions, self.n_given = eigenoptions, n_given
        self.option_probability, self.action_noise_probability, self.discovered_termination = chances
        others = [] if eigenoptions is None else eigenoptions.in_keys
        self._declare_keys(*network.in_keys, *others, *ADVICE_KEYS * bool(n_given))

    def option(self, index: int) -> Option:
        """A frozen copy of a discovered option, which counts from ``n_given``."""
        if self.eigenoptions is None or not self.n_given <= index < self._count_options():
            raise IndexError(f"Option {index} is not one that this actor has discovered.")
        source = Frozen(KeyedOutputs(self.eigenoptions, ["eigenoption_value"]))
        return Option(Head(source, partial(greedy_policy, index - self.n_given)), self.discovered_termination)

    def _count_options(self) -> float:
        """Known without a pass if the eigenoptions end in an ``Unflatten``, as the builder's do."""
        last = list(self.modules())[-1]
        return self.n_given + last.unflattened_size[0] if isinstance(last, nn.Unflatten) else math.inf  # type: ignore[operator]

    def _agent(self) -> OptionValueAgent:
        chances = (self.option_probability, self.action_noise_probability, self.discovered_termination)
        return OptionValueAgent(as_given, self.epsilon, *chances, self._forced())

    def _observation(self, data: TensorDictBase) -> list[Any]:
        values, own = self._outputs(self.network, data)["option_value"], None
        if self.eigenoptions is not None:
            own = self._outputs(self.eigenoptions, data)["eigenoption_value"]
        self._require_actions(values.shape[-1] - self.n_given - (0 if own is None else own.shape[-2]))
        return [values, self._advice(data), own]
