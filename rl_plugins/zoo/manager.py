"""RL Zoo's experiment manager, given settings that are already read. It builds environments and models."""

from argparse import Namespace
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import optuna
from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.exp_manager import ExperimentManager
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from rl_plugins.zoo.algorithms import ALL_ALGORITHMS
from rl_plugins.zoo.models import with_statistics
from rl_plugins.zoo.six_values import taking_six_values
from rl_plugins.zoo.tasks import TaskEvaluation, adapts, split_tasks

# The flags that RL Zoo's manager takes under the same name.
_PASSED_ON = (
    *("algo", "log_folder", "tensorboard_log", "seed", "verbose", "device", "eval_env_kwargs", "n_eval_envs"),
    *(
        "optimize_hyperparameters",
        "storage",
        "study_name",
        "n_trials",
        "max_total_trials",
        "n_jobs",
        "sampler",
    ),
    *("pruner", "optimization_log_path", "n_startup_trials", "n_evaluations", "no_optim_plots"),
)


class Manager(ExperimentManager):
    """What a run and a search share. The only user of the private names of RL Zoo's manager."""

    saved_normalizer: VecNormalize | None = None
    test_tasks: list[Any] | None = None

    def __init__(self, arguments: Namespace, settings: dict[str, Any]) -> None:
        super().__init__(
            arguments,
            env_id=arguments.env,
            env_kwargs=settings.get("env_kwargs"),
            n_eval_episodes=arguments.eval_episodes,
            vec_env_type=arguments.vec_env,
            **{name: getattr(arguments, name) for name in _PASSED_ON},
        )
        self.algorithm: Any = ALL_ALGORITHMS[self.algo]
        self.settings = settings
        self.vec_env_class = taking_six_values(self.vec_env_class)
        self.deterministic_eval = not self.is_atari(arguments.env)
        own = dict(settings)
        if adapts(self.algorithm):
            own["train_tasks"], self.test_tasks = split_tasks(own, self._sample_tasks)
            own = {key: x for key, x in own.items() if key not in ("test_tasks", "task_seed")}
        # RL Zoo refuses a function as a schedule.
        functions = {
            key: own.pop(key)
            for key in ("learning_rate", "clip_range", "clip_range_vf")
            if callable(own.get(key))
        }
        own, self.env_wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(own)
        self._hyperparams = own | functions
        self.n_training_envs = 1 if self.algo == "ars" else self.n_envs

    def _sample_tasks(self, n: int, seed: int) -> Any:
        with closing(gymnasium.spec(self.args.env).make(**self.env_kwargs)) as env:
            return env.get_wrapper_attr("sample_tasks")(n, seed)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """RL Zoo would take the statistics of a run's final model for any of its models."""
        if self.normalize:
            env = VecNormalize(env, **self.normalize_kwargs)
        if self.saved_normalizer is not None:
            env = with_statistics(env, self.saved_normalizer)
        if eval_env and (normalizer := unwrap_vec_normalize(env)) is not None:
            normalizer.training = normalizer.norm_reward = False
        return env

    def model_arguments(self, env: VecEnv) -> dict[str, Any]:
        """The settings that the algorithm's constructor takes."""
        return self._preprocess_action_noise(dict(self._hyperparams), self.settings, env)

    def learn_arguments(self, model: Any) -> dict[str, Any]:
        """ARS plays its candidates in environments of their own."""
        if self.n_training_envs == self.n_envs:
            return {}
        makers: Any = [partial(self.create_envs, 1, no_log=True)] * self.n_envs
        return {"async_eval": AsyncEval(makers, model.policy)}

    def calls_in(self, steps: int) -> int:
        """Callbacks count steps of the vectorized environment."""
        return max(steps // self.n_envs, 1)

    def evaluation(self, steps_between: int, trial: optuna.Trial | None = None, **kwargs: Any) -> Any:
        """The callback that scores a run, or a ``trial`` of a search."""
        env = self.create_envs(self.n_eval_envs, eval_env=True)
        kwargs |= {
            "eval_freq": self.calls_in(steps_between),
            "n_eval_episodes": self.n_eval_episodes,
            "deterministic": self.deterministic_eval,
        }
        if self.test_tasks is not None:
            return TaskEvaluation(self.test_tasks, env, trial, **kwargs)
        return EvalCallback(env, **kwargs) if trial is None else TrialEvalCallback(env, trial, **kwargs)
