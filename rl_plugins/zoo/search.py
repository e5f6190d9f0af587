"""``train --optimize-hyperparameters``: RL Zoo's study, with this package's algorithms in its trials."""

import os
from contextlib import closing

import optuna
from rl_zoo3.utils import get_callback_list
from stable_baselines3 import HerReplayBuffer

from rl_plugins.learner import NonFiniteError
from rl_plugins.zoo.algorithms import SAMPLERS, base_name
from rl_plugins.zoo.manager import Manager


class Search(Manager):
    def objective(self, trial: optuna.Trial) -> float:
        """The trial's last score. One that diverges is pruned, and the search goes on."""
        logs = self.optimization_log_path and os.path.join(
            self.optimization_log_path, f"trial_{trial.number}"
        )
        evaluation = self.evaluation(
            self.n_timesteps // self.n_evaluations, trial, log_path=logs, best_model_save_path=logs
        )
        with (
            closing(evaluation.eval_env),
            closing(self.create_envs(self.n_training_envs, no_log=True)) as env,
        ):
            settings = self.model_arguments(env)
            hindsight = {
                "using_her_replay_buffer": settings.get("replay_buffer_class") is HerReplayBuffer,
                "her_kwargs": settings.get("replay_buffer_kwargs", {}),
            }
            settings |= SAMPLERS[base_name(self.algo)](trial, self.n_actions, env.num_envs, hindsight)
            verbose = self.verbose if self.verbose > 1 else 0
            model = self.algorithm(env=env, verbose=verbose, device=self.device, **settings)
            callbacks = [*get_callback_list({"callback": self.specified_callbacks}), evaluation]
            try:
                model.learn(self.n_timesteps, callbacks, **self.learn_arguments(model))
            except (
                NonFiniteError,
                AssertionError,
                ValueError,
            ) as error:  # the last two are SB3's and torch's
                raise optuna.TrialPruned(
                    f"Trial {trial.number} failed with {trial.params}: {error}"
                ) from error
        if evaluation.is_pruned:
            raise optuna.TrialPruned
        return evaluation.last_mean_reward
