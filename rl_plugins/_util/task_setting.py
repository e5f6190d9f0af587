"""Other libraries' ways to give an environment its task."""

from typing import Any

import gymnasium

# Meta-World's and learn2learn's, and that of PEARL's and VariBAD's own code.
TASK_SETTERS = ("set_task", "reset_task")
# The upper bound of ``trial_episode`` in a ``TaskCycle`` whose trials last as long as a recipe says.
ANY_TRIAL_LENGTH = 1_000_000


def translates_tasks(wrapper: Any) -> bool:
    """Whether its ``reset`` names the option "task". A setter beneath it may then take other tasks."""
    return isinstance(wrapper, gymnasium.Wrapper) and "task" in type(wrapper).reset.__code__.co_consts


def set_task(env: gymnasium.Env, task: Any) -> None:
    """Call the first of the ``TASK_SETTERS`` that ``env`` has, unless a wrapper translates tasks."""
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if translates_tasks(layer):
            return
        layer = layer.env
    for name in [name for name in TASK_SETTERS if env.has_wrapper_attr(name)][:1]:
        env.get_wrapper_attr(name)(task)


class _Translating(type):
    def __instancecheck__(cls, wrapper: Any) -> bool:
        return translates_tasks(wrapper)


class TranslatingWrapper(metaclass=_Translating):
    """For ``VecEnv.env_is_wrapped``, the one question about wrappers that reaches into another process."""
