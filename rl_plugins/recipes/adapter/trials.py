"""TorchRL's side of a recipe that learns from trials on a family of tasks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from rl_plugins._util.task_setting import ANY_TRIAL_LENGTH
from rl_plugins.recipes.adapter.off_policy import OffPolicyHost
from rl_plugins.recipes.adapter.specs import inspect_env
from rl_plugins.recipes.adapter.trial_policy import (
    ENV_ID,
    TRIAL_KEYS,
    Contexts,
    TrialPolicy,
    offer_trial_length,
    require_trial_length,
    upper_bound,
)
from rl_plugins.recipes.parts.episode_plan import EpisodePlan

_MARKS = (ENV_ID, *TRIAL_KEYS, "is_init")
_STORED = (
    *("observation", "action", "action_mask"),
    *(
        ("next", key)
        for key in ("observation", "reward", "critic_reward", "done", "terminated", "action_mask")
    ),
)


@dataclass
class OpenTrial:
    """One environment's trial: its task, its key in the buffer, and the steps of its present episode."""

    task: int
    key: int
    is_context: bool = True
    steps: list[TensorDictBase] = field(default_factory=list)


class TrialHost(OffPolicyHost):
    """Sorts a collector's steps into each environment's trial, and hands over each episode as it ends."""

    left_out = TRIAL_KEYS
    policy: TrialPolicy

    def start(self) -> None:
        self.recipe.check_networks()
        self.n_tasks = upper_bound(self.env, "task")
        if upper_bound(self.env, "trial_episode") != ANY_TRIAL_LENGTH:
            require_trial_length(self.env, self.recipe.episode_plan().total)
        self._buffer = self.recipe.make_buffer(self.n_tasks)
        self._trials: dict[int, OpenTrial] = {}  # by env_id
        super().start()

    def check_sizes(self) -> None:
        self.recipe.check_batch_memory()

    def make_policy(self) -> TrialPolicy:
        return TrialPolicy(self.recipe, self.entries)

    @property
    def buffer(self) -> Any:  # type: ignore[override]
        return self._buffer

    def replay(self) -> Any:
        return self._buffer

    # Learning

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        steps = super().read(batch)
        if missing := [key for key in _MARKS if key not in batch]:
            raise KeyError(f"The batch has no {missing}. Collect it with recipe.policy, over a TaskCycle.")
        # [time, environment, _MARKS]. This is_init is the collector's, whereas that of steps is inferred.
        marks = torch.stack([batch[key].reshape(-1, batch.shape[-1]).T.long().cpu() for key in _MARKS], -1)
        if (highest := int(marks[..., 1].max())) >= self.n_tasks:
            raise ValueError(
                f"The batch has task {highest}, but the recipe's environment has {self.n_tasks}."
            )
        reward = steps["next", "reward"]
        paid = steps["next", self.recipe.settings.critic_reward_key or "reward"]
        return steps.set(("next", "critic_reward"), paid.to(reward).reshape(reward.shape)).set("marks", marks)

    def learn(self, steps: TensorDictBase) -> None:
        stored = steps.select(*_STORED, strict=False).clone()  # a collector may reuse its memory
        rewards, dones = (steps["next", key][..., 0].numpy() for key in ("reward", "done"))
        for time, step in enumerate(stored.unbind(0)):
            marks = steps["marks"][time].tolist()
            self._start_episodes(marks)
            for (env, *_), transition, done in zip(marks, step.unbind(0), dones[time], strict=True):
                self._trials[env].steps.append(transition)
                if done:
                    self._store_episode(self._trials[env])
            self.advance(rewards[time], dones[time], steps["is_init"][time].numpy())
            self.recipe.on_step()
            self.update_if_due(dones[time])

    def _start_episodes(self, marks: list[list[int]]) -> None:
        """Close what the environments have left behind, and open any new trials."""
        trials, new = self._trials, {}
        for env, task, episode, is_init in marks:
            if env in trials and (is_init or task != trials[env].task):
                self._store_episode(trials[env])  # one that was cut short
            if env not in trials or task != trials[env].task or (is_init and episode == 0):
                new[env] = task
        if new:
            self.recipe.end_trials([trials[env].key for env in new if env in trials])
            order = list(trials | new)
            keys = self.recipe.start_trials([order.index(x) for x in new], list(new.values()), self.n_tasks)
            trials |= {env: OpenTrial(new[env], key) for env, key in zip(new, keys, strict=True)}
        plan = self.recipe.episode_plan()
        for env, _, episode, _ in marks:
            trials[env].is_context = plan.is_context(episode)

    def _store_episode(self, trial: OpenTrial) -> None:
        if trial.steps:
            self.recipe.keep(trial.key, torch.stack(trial.steps), trial.is_context)
            trial.steps = []

    def _store_unfinished_episodes(self) -> None:
        for trial in self._trials.values():
            self._store_episode(trial)

    def update(self, n_updates: int) -> None:
        if self.recipe.needs_unfinished_episodes(sum(len(trial.steps) for trial in self._trials.values())):
            self._store_unfinished_episodes()
        super().update(n_updates)

    def finish(self) -> None:
        self._store_unfinished_episodes()
        super().finish()

    # Evaluating

    @torch.no_grad()
    def evaluate(
        self,
        env: EnvBase,
        n_episodes: int,
        sample_latent: bool = True,
        adaptation_episodes: int | None = None,
    ) -> np.ndarray:
        """Returns, ``[task, episode]``, of the first whole trial on each task."""
        plan = EpisodePlan.for_evaluation(n_episodes, adaptation_episodes)
        inspect_env(env)
        n, n_tasks = env.batch_size.numel(), upper_bound(env, "task")
        agent, contexts = self.recipe.agent().for_one_task(), Contexts(n)
        data, state = env.reset(), agent.initial_state(n)
        offer_trial_length(env, n_episodes)  # the reset has started any batch of environments
        starts, never = np.ones(n, bool), torch.zeros(n, dtype=torch.bool)
        returns: list[list[float]] = [[] for _ in range(n)]
        found: dict[int, list[float]] = {}
        self.recipe.networks.set_training_mode(False)
        while len(found) < n_tasks:
            tasks, episodes = (data[key].flatten().tolist() for key in TRIAL_KEYS)
            for i in np.flatnonzero(starts).tolist():
                if episodes[i] == 0 and 0 < len(returns[i]) < n_episodes:
                    raise ValueError(
                        f"This environment's trials end after {len(returns[i])} episodes, and n_episodes is "
                        f"{n_episodes}. Evaluate on a TaskCycle of its own, and leave its n_episodes out."
                    )
                # A trial that was under way does not count.
                returns[i] = [0.0] if episodes[i] == 0 else [*returns[i], 0.0] if returns[i] else []
                belief = contexts.at_start(agent, plan, i, episodes[i])
                for part, value in zip(state, agent.episode_state(belief, not sample_latent), strict=True):
                    part[i] = value
            self.policy.act(data, (*state, never), never, True)  # the state is ready, so nothing starts
            step, data = env.step_and_maybe_reset(data)
            steps = self.entries.transitions(step.reshape(-1)).cpu()
            state = (contexts.after_step(agent, plan, state[0], steps, episodes), *state[1:])
            starts = steps["next", "done"].flatten().numpy()
            for i, reward in enumerate(steps["next", "reward"].flatten().tolist()):
                if returns[i]:
                    returns[i][-1] += reward
                if starts[i] and len(returns[i]) == n_episodes:
                    found.setdefault(tasks[i], returns[i])
        return np.array([found[task] for task in range(n_tasks)])

    # Saving

    def state_dict(self) -> dict[str, Any]:
        trials = [
            vars(trial) | {"env": env, "steps": [step.to_dict() for step in trial.steps]}
            for env, trial in self._trials.items()
        ]
        return super().state_dict() | {"trials": trials}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._trials = {
            x["env"]: OpenTrial(x["task"], x["key"], x["is_context"], [TensorDict(y) for y in x["steps"]])
            for x in state["trials"]
        }
