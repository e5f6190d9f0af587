"""TorchRL's side of a recipe that reads each step's cost."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

from rl_plugins.data.cost_margins import require_reported
from rl_plugins.data.info_readers import CostReader
from rl_plugins.recipes.adapter.off_policy import OffPolicyHost


class InfoHost(OffPolicyHost):
    """Has a Gymnasium environment's ``info`` read as SB3 would. A cost is never a part of the observation."""

    def __init__(self, env: EnvBase, recipe: Any, settings: Any, *args: Any) -> None:
        key = self.cost_key = settings.cost_key
        self.left_out = () if key is None else (key,)
        self.is_gym = _add_readers(env, key)
        super().__init__(env, recipe, settings, *args)
        if key is not None and key not in env.full_observation_spec.keys(True, True):
            raise ValueError(
                f"cost_key is {key!r}, but the environment's observation spec has no such entry."
            )

    def steps_per_batch(self) -> int:
        """A violation must be learnt before the next action."""
        return super().steps_per_batch() if self.cost_key is None else 1

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        """The agent's columns are only logged here, and a change of its rule changes them."""
        self.policy.column_keys = [key for key in self.recipe.agent().column_keys if key in batch]
        steps = super().read(batch)
        if self.cost_key is not None and self.is_gym:  # the user's collector has environments of its own
            require_reported(self.recipe.networks.safety_critic, steps["next", self.cost_key], self.cost_key)
        return steps


def _add_readers(env: EnvBase, cost_key: str | None, is_copy: bool = False) -> bool:
    """Returns whether costs come from an ``info``. A batch's own environments can only be checked."""
    if isinstance(env, TransformedEnv):
        is_gym = _add_readers(env.base_env, cost_key, is_copy)
        env.empty_cache()
        return is_gym
    if isinstance(env, SerialEnv | ParallelEnv) and cost_key is not None:
        with torch.random.fork_rng(devices=[]):
            inner = env.create_env_fn[0](**env.create_env_kwargs[0])
        try:
            return _add_readers(inner, cost_key, is_copy=True)
        finally:
            inner.close(raise_if_closed=False)
    if not isinstance(env, GymWrapper):
        return False
    readers = {(type(reader), getattr(reader, "key", None)) for reader in env.info_dict_reader}
    is_observed = (
        isinstance(parts := getattr(env.observation_space, "spaces", None), dict) and cost_key in parts
    )
    if cost_key is not None and not is_observed and (CostReader, cost_key) not in readers:
        if is_copy:
            raise ValueError(
                "Every step needs a cost. In the function that makes each environment of the batch, call "
                f"env.set_info_dict_reader(rl_plugins.data.CostReader({cost_key!r}))."
            )
        spec = env.full_observation_spec.get(cost_key, Unbounded(env.batch_size))
        env.set_info_dict_reader(CostReader(cost_key, spec))
    return not is_observed
