"""What PEARL and VariBAD need that RL Zoo lacks: tasks, and evaluation after adapting."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optuna
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.sb3 import AdaptationCallback
from rl_plugins.sb3.meta.algorithm import MetaAlgorithm
from rl_plugins.zoo.errors import UsageError

_CONTEXT_EPISODES = 2


def adapts(algorithm: type) -> bool:
    """Whether it trains on a family of tasks."""
    return issubclass(algorithm, MetaAlgorithm)


def split_tasks(settings: dict[str, Any], sample: Callable[[int, int], Any]) -> tuple[list[Any], list[Any]]:
    """The training and test tasks. ``settings`` lists each, or says how many ``sample`` is to draw."""
    if missing := [key for key in ("train_tasks", "test_tasks") if not settings.get(key)]:
        raise UsageError(
            f"This algorithm needs {' and '.join(missing)}: a list of tasks, or how many to draw."
        )
    train, test = settings["train_tasks"], settings["test_tasks"]
    n_train, n_test = (each if isinstance(each, int) else 0 for each in (train, test))
    if min(n_train, n_test) < 0:
        raise UsageError(f"train_tasks and test_tasks cannot be negative, got {train} and {test}.")
    if not n_train + n_test:
        return list(train), list(test)
    try:
        # One draw, since two from one seed would overlap. The run's seed stays out, so that resuming works.
        drawn = list(sample(n_train + n_test, settings.get("task_seed", 0)))
    except AttributeError as error:
        raise UsageError(
            "The environment cannot draw tasks. Give it sample_tasks(n, seed), or list them, as in "
            f"--hyperparams 'train_tasks:[0.1, 0.5]' 'test_tasks:[0.3]'. ({error})"
        ) from error
    return drawn[:n_train] if n_train else list(train), drawn[n_train:] if n_test else list(test)


class TaskEvaluation(AdaptationCallback):
    """Stands in for RL Zoo's two evaluation callbacks. The score is each test task's last episode."""

    def __init__(
        self,
        tasks: list[Any],
        eval_env: VecEnv,
        trial: optuna.Trial | None = None,
        *,
        n_eval_episodes: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(eval_env, tasks, n_eval_episodes, verbose=int(trial is None), **kwargs)
        self.trial, self.is_pruned = trial, False

    def _logged_arrays(self) -> dict[str, Any]:
        # RL Zoo's plots need two dimensions.
        last = {name: found[..., -1] for name, found in super()._logged_arrays().items()}
        return last | {"by_episode": np.array(self.evaluations_results)}

    def _on_step(self) -> bool:
        proceed = super()._on_step()
        if self.n_calls % self.eval_freq:
            return proceed
        if self.trial is not None:
            self.trial.report(self.last_mean_reward, len(self.evaluations_results))
            self.is_pruned = self.trial.should_prune()
        return proceed and not self.is_pruned


def adapted_state(model: MetaAlgorithm, env: VecEnv, settings: dict[str, Any], seed: int) -> Any:
    """The ``state`` for ``predict``, after adapting to one test task, which ``seed`` picks."""
    _, tasks = split_tasks(settings, lambda *given: env.env_method("sample_tasks", *given, indices=0)[0])
    task = tasks[seed % len(tasks)]
    print(f"Adapting to the test task {task} for {_CONTEXT_EPISODES} episodes")
    return tuple(
        part.repeat(env.num_envs, 0) for part in model.adapt(env, task, _CONTEXT_EPISODES, seed=seed)
    )
