"""Other libraries' ways to give an environment its task."""

from collections.abc import Callable
from typing import Any

# Meta-World's and learn2learn's, and that of PEARL's and VariBAD's own code.
_SETTERS = ("set_task", "reset_task")
# Meta-World's registered environments draw a new task at every reset, until this is called with False.
_REDRAW_SWITCH = "toggle_sample_tasks_on_reset"
# The upper bound of ``trial_episode`` in a ``TaskCycle`` whose trials last as long as a recipe says.
ANY_TRIAL_LENGTH = 1_000_000


def give_task(
    task: Any, has_method: Callable[[str], bool], call: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """Call an environment's setter, if it has one, and return the options for its next ``reset``.

    Args:
        has_method: whether the environment, or any of its wrappers, has a method of this name.
        call: calls the outermost method of this name with one argument.
    """
    if has_method(_REDRAW_SWITCH):
        call(_REDRAW_SWITCH, False)
    if (setter := next(filter(has_method, _SETTERS), None)) is not None:
        try:
            call(setter, task)
        except Exception as error:
            raise ValueError(
                f"The environment's {setter}() failed on the task {task!r:.80}, with {error!r}. Pass tasks "
                f"that it takes. A wrapper that translates tasks must do so in a {setter}() of its own, "
                "which is then called instead."
            ) from error
    return {"task": task}
