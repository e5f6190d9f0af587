"""Reading each step's costs from a TorchRL environment, as SB3 would from its ``info``."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

from rl_plugins._util.internals import wrap_gymnasium_env
from rl_plugins._util.six_values import with_cost_in_info
from rl_plugins.data.cost_margins import require_reported
from rl_plugins.data.info_readers import CostReader, may_be_filled_in


class CostEntries:
    """Has ``env`` give the costs ``keys`` under ``next``, and checks that a collector's batches have them."""

    def __init__(self, env: EnvBase, keys: Sequence[str]) -> None:
        if keys:
            take_six_values(env)
        self.from_info = [key for key in keys if _add_reader(env, key)]
        self._n_zeros = dict.fromkeys(
            self.from_info, 0
        )  # how many came, while all could stand for missing ones
        if missing := [key for key in keys if key not in env.full_observation_spec.keys(True, True)]:
            raise ValueError(
                f"The settings read the cost {missing[0]!r}, but the environment's observation spec has no "
                "such entry."
            )

    def check(self, steps: TensorDictBase) -> None:
        """A user's collector has environments of its own, which may lack the reader."""
        for key, n_zeros in list(self._n_zeros.items()):
            if may_be_filled_in(costs := steps["next", key]):
                require_reported(n_zeros, costs, key)
                self._n_zeros[key] += costs.numel()
            else:
                del self._n_zeros[key]


def take_six_values(env: EnvBase) -> None:
    """Let a single Gymnasium environment step as Safety-Gymnasium's do."""
    if isinstance(env, TransformedEnv):
        take_six_values(env.base_env)
    elif isinstance(env, GymWrapper) and not env.batch_size:
        wrap_gymnasium_env(env, with_cost_in_info)


def _add_reader(env: EnvBase, key: str, is_copy: bool = False) -> bool:
    """Returns whether the cost comes from an ``info``. A batch's own environments can only be checked."""
    if isinstance(env, TransformedEnv):
        is_gym = _add_reader(env.base_env, key, is_copy)
        env.empty_cache()
        return is_gym
    if isinstance(env, SerialEnv | ParallelEnv):
        with torch.random.fork_rng(devices=[]):
            inner = env.create_env_fn[0](**env.create_env_kwargs[0])
        try:
            return _add_reader(inner, key, is_copy=True)
        finally:
            inner.close(raise_if_closed=False)
    if not isinstance(env, GymWrapper):
        return False
    readers = {(type(reader), getattr(reader, "key", None)) for reader in env.info_dict_reader}
    is_observed = isinstance(parts := getattr(env.observation_space, "spaces", None), dict) and key in parts
    if not is_observed and (CostReader, key) not in readers:
        if is_copy:
            raise ValueError(
                "Every step needs a cost. In the function that makes each environment of the batch, call "
                f"env.set_info_dict_reader(rl_plugins.data.CostReader({key!r}))."
            )
        spec = env.full_observation_spec.get(key, Unbounded(env.batch_size))
        env.set_info_dict_reader(CostReader(key, spec))
    return not is_observed
