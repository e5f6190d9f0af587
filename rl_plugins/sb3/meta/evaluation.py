"""How well a PEARL or VariBAD model adapts to given tasks."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize

from rl_plugins.recipes.parts.episode_plan import EpisodePlan
from rl_plugins.sb3.common.io.files import replacing
from rl_plugins.sb3.meta.collection import TrialCollection
from rl_plugins.sb3.meta.tasks import check_task_protocol, listed_tasks
from rl_plugins.sb3.meta.trial import Trial


class Outcome(NamedTuple):
    """Of one task's trial: each episode's return and success, and the belief after them."""

    returns: list[float]
    successes: list[float]
    belief: torch.Tensor


def run_trials(
    model: TrialCollection,
    env: Any,
    tasks: Sequence[Any],
    plan: EpisodePlan,
    deterministic: bool,
    sample_latent: bool,
    seed: int | None,
    check_tasks: bool = False,
    start: torch.Tensor | None = None,
) -> list[Outcome]:
    """A trial on each task, from the prior; or from a deployed agent's belief ``start``."""
    if not sample_latent and model.policy.agent.adapts_within_episodes:
        raise ValueError(f"{type(model).__name__} draws no latent, so sample_latent would do nothing.")
    env, policy = model.trial_env(env), model.policy
    seeds = model.evaluation_seeds if seed is None else np.random.default_rng(seed)
    if seed is not None:
        env.seed(seed)
    policy.set_training_mode(False)
    finished, checked, n_episodes = [], model._checked(env), plan.total
    own_seed = int(seeds.integers(2**62))
    with _leaving_no_trace(model, env, own_seed):
        for first in range(0, len(tasks), env.num_envs):
            chunk = list(tasks[first : first + env.num_envs])
            padded = chunk + chunk[-1:] * (env.num_envs - len(chunk))
            trial = Trial(
                policy,
                model.recipe.agent,
                checked,
                padded,
                plan,
                sample_latent=sample_latent,
                may_change=start is not None,
                start=start,
            )
            while min(map(len, trial.returns[: len(chunk)])) < n_episodes:
                trial.play(deterministic)
            finished += [
                Outcome(trial.returns[i][:n_episodes], trial.successes[i][:n_episodes], trial.belief(i))
                for i in range(len(chunk))
            ]
        if check_tasks:  # afterwards, since it seeds the environment
            check_task_protocol(checked, tasks, own_seed % 2**30, model.action_mask_key)
    return finished


@contextmanager
def _leaving_no_trace(model: TrialCollection, env: VecEnv, seed: int) -> Iterator[None]:
    """Draw from a generator of our own, and keep running statistics as they are."""
    normalizer, on_gpu = unwrap_vec_normalize(env), model.device.type == "cuda"
    was_training = normalizer is not None and normalizer.training
    with torch.random.fork_rng(range(torch.cuda.device_count() * on_gpu)):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed_all(seed)
        try:
            if normalizer is not None:
                normalizer.training = False
            yield
        finally:
            if normalizer is not None:
                normalizer.training = was_training
            if model.trains_on(env):  # or training would replay the evaluation's episodes
                env.seed()


def evaluate_adaptation(
    model: TrialCollection,
    env: Any,
    tasks: Sequence[Any] | None = None,
    n_episodes: int = 3,
    *,
    adaptation_episodes: int | None = None,
    deterministic: bool = True,
    sample_latent: bool = True,
    seed: int | None = None,
    check_tasks: bool = True,
    return_successes: bool = False,
) -> Any:
    """Returns, ``[task, episode]``. Each task starts from the prior and sees only its own episodes.

    Args:
        model: a ``PEARL`` or ``VariBAD`` model.
        env: an environment, a ``VecEnv`` (which runs several tasks at once) or a list of factories.
        tasks: what ``reset`` is given; for a list of factories, indices, by default all.
        adaptation_episodes: how many of the ``n_episodes`` adapt. The belief is frozen for the rest, as in
            Meta-World's protocol. By default, all adapt.
        deterministic: whether actions are the policy's mode.
        sample_latent: whether PEARL draws each episode's z, as in the paper, or takes the posterior's mean.
        seed: seeds the environment and the draws.
        check_tasks: whether to play a few random episodes afterwards, to see that ``env`` follows its task.
        return_successes: whether to return a pair, with 1 or 0 for each episode in the second array: whether
            ``info["success"]`` held at any step, or ``info["is_success"]`` at the last. NaN without either.
    """
    tasks, plan = listed_tasks(env, tasks), EpisodePlan.for_evaluation(n_episodes, adaptation_episodes)
    trials = run_trials(model, env, tasks, plan, deterministic, sample_latent, seed, check_tasks)
    returns, successes = (np.array([trial[part] for trial in trials]) for part in (0, 1))
    return (returns, successes) if return_successes else returns


class AdaptationCallback(EventCallback):
    """Runs ``evaluate_adaptation`` on test tasks, and keeps the model with the best score.

    The score is the mean return of the last episode or, with ``adaptation_episodes``, of all the frozen ones.

    Args:
        eval_freq: steps of the training ``VecEnv`` between evaluations, as in SB3's ``EvalCallback``.
        best_model_save_path: a folder for ``best_model.zip`` and, if there is one, ``vecnormalize.pkl``.
        log_path: a folder for ``evaluations.npz``, whose ``results`` are ``[evaluation, task, episode]``,
            as are its ``successes`` if the environment reports them.
        callback_on_new_best: such as SB3's ``StopTrainingOnRewardThreshold``.
        callback_after_eval: such as SB3's ``StopTrainingOnNoModelImprovement``.
        seed: the same at every evaluation, so that scores differ by the model alone.

    The other arguments are those of ``evaluate_adaptation``. The tasks are checked at the first evaluation.
    """

    model: TrialCollection

    def __init__(
        self,
        eval_env: Any,
        tasks: Sequence[Any] | None = None,
        n_episodes: int = 3,
        *,
        adaptation_episodes: int | None = None,
        eval_freq: int = 10_000,
        best_model_save_path: str | Path | None = None,
        log_path: str | Path | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        deterministic: bool = True,
        sample_latent: bool = True,
        seed: int | None = 0,
        verbose: int = 1,
    ) -> None:
        if eval_freq < 1:
            raise ValueError(f"eval_freq must be at least 1, got {eval_freq}.")
        EpisodePlan.for_evaluation(n_episodes, adaptation_episodes)  # raises now, and not during training
        super().__init__(callback_on_new_best, verbose)
        self.eval_env, self.tasks, self.n_episodes = eval_env, listed_tasks(eval_env, tasks), n_episodes
        self.eval_freq, self.best_model_save_path, self.log_path = eval_freq, best_model_save_path, log_path
        self.deterministic, self.sample_latent, self.seed = deterministic, sample_latent, seed
        self.adaptation_episodes = adaptation_episodes
        self.best_mean_reward = self.last_mean_reward = -np.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[np.ndarray] = []
        self.evaluations_successes: list[np.ndarray] = []
        self.callback_on_new_best, self.callback_after_eval = callback_on_new_best, callback_after_eval
        if callback_after_eval is not None:
            callback_after_eval.parent = self

    def _init_callback(self) -> None:
        if not isinstance(self.model, TrialCollection):
            raise TypeError(f"{type(self.model).__name__} does not adapt to tasks; use SB3's EvalCallback.")
        is_blind = self.n_episodes == 1 and not self.model.policy.agent.adapts_within_episodes
        if is_blind and self.best_model_save_path is not None:
            raise ValueError(
                f"{type(self.model).__name__} adapts between episodes, so one episode would pick the best "
                "model unadapted. Evaluate for at least 2 (n_episodes, or --eval-episodes)."
            )
        self.eval_env = self.model.trial_env(self.eval_env)
        if self.model.trains_on(self.eval_env):
            raise ValueError(
                "Evaluating would cut the training trials short: give eval_env its own environments."
            )
        self._sync_normalization()
        if self.callback_after_eval is not None:
            self.callback_after_eval.init_callback(self.model)
        for folder in (self.best_model_save_path, self.log_path):
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        super().update_child_locals(locals_)
        if self.callback_after_eval is not None:
            self.callback_after_eval.update_locals(locals_)

    def _sync_normalization(self) -> None:
        if self.model.get_vec_normalize_env() is not None:
            try:
                sync_envs_normalization(self.model.env, self.eval_env)  # type: ignore[arg-type]
            except (AttributeError, AssertionError) as error:
                raise ValueError("Training uses VecNormalize: wrap eval_env in the same way.") from error

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        self._sync_normalization()
        returns, successes = evaluate_adaptation(
            self.model,
            self.eval_env,
            self.tasks,
            self.n_episodes,
            adaptation_episodes=self.adaptation_episodes,
            deterministic=self.deterministic,
            sample_latent=self.sample_latent,
            seed=self.seed,
            check_tasks=not self.evaluations_results,
            return_successes=True,
        )
        self._record(returns, successes)
        goes_on = self._on_new_best() if self.last_mean_reward > self.best_mean_reward else True
        return goes_on and (self.callback_after_eval is None or self.callback_after_eval.on_step())

    def _on_new_best(self) -> bool:
        self.best_mean_reward = self.last_mean_reward
        if self.best_model_save_path is not None:
            self.model.save(Path(self.best_model_save_path) / "best_model")
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                with replacing(Path(self.best_model_save_path) / "vecnormalize", "pkl") as file:
                    pickle.dump(normalizer, file)
        return self._on_event()

    def _logged_arrays(self) -> dict[str, Any]:
        arrays = {"results": self.evaluations_results, "successes": self.evaluations_successes}
        return {name: np.array(found) for name, found in arrays.items() if not np.isnan(found).all()}

    def _record(self, returns: np.ndarray, successes: np.ndarray) -> None:
        means = returns.mean(0)
        scored = slice(self.adaptation_episodes or -1, None)
        self.last_mean_reward = float(means[scored].mean())
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(returns)
        self.evaluations_successes.append(successes)
        if self.log_path is not None:
            with replacing(Path(self.log_path) / "evaluations", "npz") as file:
                np.savez(file, timesteps=self.evaluations_timesteps, **self._logged_arrays())
        if self.verbose:
            print(f"At {self.num_timesteps} steps, mean return by episode: {means.round(2)}", flush=True)
        for episode, mean in enumerate(means, 1):
            self.logger.record(f"eval/return_episode_{episode}", float(mean))
        if not np.isnan(successes).all():
            rates = np.nan_to_num(successes).mean(0)  # some environments only speak up on success
            if self.verbose:
                print(f"Success rate by episode: {rates.round(2)}", flush=True)
            for episode, rate in enumerate(rates, 1):
                self.logger.record(f"eval/success_rate_episode_{episode}", float(rate))
            self.logger.record("eval/success_rate", float(rates[scored].mean()))
        self.logger.record("eval/mean_reward", self.last_mean_reward)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
