"""Which environment ``predict`` is acting in, so that it can read that environment's action masks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.sb3.common.env import masks
from rl_plugins.sb3.common.env.stepping import standing_in


class Served(NamedTuple):
    """An environment, and a function that gives its present masks, or None if it has none."""

    env: Any
    read_masks: Callable[[], Any]
    is_first_step: bool = False


def evaluated_env() -> Served | None:
    """The environment of SB3's ``evaluate_policy``, if that is who called ``predict``.

    That function, which ``EvalCallback`` runs too, passes no masks and has no hook before an action. So they
    are found through its variables ``env``, ``dones`` and ``infos``.
    """
    frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None and frame.f_code.co_name == "predict":
        frame = frame.f_back
    if frame is None or frame.f_code is not evaluate_policy.__code__:
        return None
    variables = frame.f_locals
    env, dones, infos = variables["env"], variables.get("dones"), variables.get("infos")
    return Served(env, lambda: _masks(env, masks.present_infos(env, dones, infos)), infos is None)


@contextmanager
def watching(env: Any) -> Iterator[Served]:
    """Follow a Gymnasium environment or a ``VecEnv`` through the user's own loop."""
    latest: list[Any] = []  # the info of each environment's present state

    def noting(call: Callable[..., Any], is_reset: bool, *args: Any, **kwargs: Any) -> Any:
        outcome = call(*args, **kwargs)
        if isinstance(env, VecEnv):
            latest[:] = masks.present_infos(env) if is_reset else masks.present_infos(env, *outcome[2:])
        else:
            latest[:] = [outcome[-1]]
        return outcome

    step = "step_wait" if isinstance(env, VecEnv) else "step"
    with standing_in([(env, x, partial(noting, getattr(env, x), x == "reset")) for x in ("reset", step)]):
        yield Served(env, lambda: _masks(env, latest))


def _masks(env: Any, infos: Any) -> Any:
    if masks.offers_masks(env):
        return masks.read_masks(env)
    return masks.masks_in(infos) if masks.infos_have_masks(env, infos) else None
