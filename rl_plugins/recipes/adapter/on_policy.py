"""TorchRL's side of a recipe that learns from rollouts."""

from typing import Any

import torch
from tensordict import TensorDictBase

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.memory import require_memory
from rl_plugins.data.rollouts import Rollout
from rl_plugins.data.sizes import transition_bytes
from rl_plugins.recipes.adapter.host import Host
from rl_plugins.recipes.adapter.policy import ALARM, DRAWN_ACTION, IS_DETERMINISTIC


class OnPolicyHost(Host):
    """Joins whole batches into a rollout. Splitting one would train on steps that an older policy took.

    ``buffer`` is the latest rollout, ``[time, env]``. A checkpoint leaves out an unfinished one.
    """

    _batches: tuple[TensorDictBase, ...] = ()

    def check_sizes(self) -> None:
        problem, n_steps = self.problem, self.recipe.rollout_length()
        needed = n_steps * problem.n_envs * transition_bytes(problem.observation_space, problem.action_space)
        require_memory(needed, f"A rollout of n_steps={n_steps}")

    def start(self) -> None:
        super().start()
        self.recipe.on_rollout_start()

    def replay(self) -> Rollout | None:
        if self.buffer is None:
            return None
        return Rollout(FlatBatch.of(self.buffer)._replace(names=("time", None)))

    def steps_per_batch(self) -> int:
        return self.recipe.rollout_length()

    def learn(self, steps: TensorDictBase) -> None:
        figures = (steps["next", "reward"][..., 0], steps["next", "done"][..., 0], steps["is_init"])
        for reward, done, is_init in zip(*(x.numpy() for x in figures), strict=True):
            self.advance(reward, done, is_init)
        if (constraints := self.recipe.constraints) is not None:
            rewards = steps["next", "reward"] = steps["next", "reward"].clone()
            for step, reward in zip(steps.unbind(0), rewards.numpy(), strict=True):
                self.keep_constraints(arrays := step.numpy(), infos := self.infos_of(arrays))
                reward[:, 0] = constraints.priced(reward[:, 0], infos)
            # The loss needs actions that were drawn. Where those were ignored, their mean gradient is 0.
            steps["action"] = steps.get(DRAWN_ACTION, steps["action"])
            steps = steps.exclude("taken_action", "episode", ALARM, DRAWN_ACTION, IS_DETERMINISTIC)
        if "next_memory" in steps:
            steps.rename_key_("next_memory", ("next", "memory"))
        self._batches += (steps.exclude("is_cut").clone(),)  # a collector reuses its tensors
        if sum(map(len, self._batches)) < self.recipe.rollout_length():
            return
        self.buffer, self._batches = torch.cat(self._batches).to(self.problem.device), ()  # type: ignore[arg-type]
        self.set_learning_rates()
        self.recipe.update()
        self.recipe.on_rollout_start()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches = ()
