"""Acting through trials under TorchRL: the policy, and the transform that keeps its belief about the task."""

from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import torch
from gymnasium.spaces import flatdim
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from rl_plugins._util.task_setting import ANY_TRIAL_LENGTH
from rl_plugins.modules import Decision
from rl_plugins.modules.agents.belief import TaskAgent
from rl_plugins.modules.agents.protocol import Agent, Layout, State
from rl_plugins.modules.agents.trial_primer import PolicyLink, TrialPrimer
from rl_plugins.recipes.adapter.entries import Entries
from rl_plugins.recipes.adapter.policy import RecipePolicy
from rl_plugins.recipes.parts.episode_plan import EpisodePlan

TRIAL_KEYS = ("task", "trial_episode")  # what ``TaskCycle`` adds to the observation
ENV_ID, LAST_ACTION = "env_id", "last_action"


class Contexts:
    """The context of each environment's trial, and the beliefs that follow from it."""

    def __init__(self, n_envs: int) -> None:
        self.steps: list[list[TensorDictBase]] = [[] for _ in range(n_envs)]

    def after_step(
        self, agent: TaskAgent, plan: EpisodePlan, belief: Tensor, steps: TensorDictBase, episodes: list[int]
    ) -> Tensor:
        """Take in one transition of each environment."""
        for context, step, episode in zip(self.steps, steps.clone().unbind(0), episodes, strict=True):
            if plan.is_context(episode):
                context.append(step)
        if not agent.adapts_within_episodes:
            return belief
        return agent.observe((belief,), plan.with_context_marked(steps, episodes))[0]

    def at_start(self, agent: TaskAgent, plan: EpisodePlan, env: int, episode: int) -> Tensor:
        """The belief with which environment ``env`` starts that episode of its trial."""
        if episode == 0:
            self.steps[env] = []
        if self.steps[env] and plan.is_informed(episode):
            return agent.belief_after(torch.stack(self.steps[env]))  # type: ignore[arg-type]
        return agent.encoder.prior_belief()


class TrialPolicy(RecipePolicy):
    """Acts on the belief that a ``TrialTracker`` keeps. It remembers its last action, for the warm-up."""

    def __init__(self, recipe: Any, entries: Entries) -> None:
        super().__init__(recipe, entries)
        self.link = PolicyLink()
        self.state_keys.append(LAST_ACTION)
        self.in_keys, self.out_keys = [*self.in_keys, LAST_ACTION], [*self.out_keys, ("next", LAST_ACTION)]

    def make_tensordict_primer(self) -> "TrialTracker":
        """The transform that makes an environment follow the episode plan, and carry the belief."""
        return TrialTracker(self)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.link.acting = self
        return super().forward(tensordict)

    def decide(
        self, observation: Any, state: Any, is_first: Tensor, deterministic: bool, mask: Any
    ) -> Decision:
        *own, last = state
        action, following, columns = super().decide(observation, tuple(own), is_first, deterministic, mask)
        if not deterministic and self.recipe.is_warming_up():
            arrays = [None if x is None else x.numpy(force=True) for x in (action, last, is_first, mask)]
            action = torch.from_numpy(self.recipe.warm_up_actions(*arrays)).to(action)
        return Decision(action, (*following, action), columns)


@dataclass
class _Carried(Agent):
    """Tells a primer what to carry from step to step."""

    layout: Layout

    def state_layout(self) -> Layout:
        return self.layout


class TrialTracker(TrialPrimer):
    """Moves the belief at each step, and computes it anew from the trial's context where an episode starts.

    It also gives each environment an ``env_id``, so that batches from several workers may come in any order.
    A collector that is restored starts its trials again.
    """

    def __init__(self, policy: TrialPolicy) -> None:
        recipe, space = policy.recipe, policy.entries.action.space
        action = ((), torch.long) if recipe.is_discrete else ((flatdim(space),), torch.get_default_dtype())
        layout = recipe.agent().for_one_task().state_layout() | {
            LAST_ACTION: action,
            ENV_ID: ((1,), torch.long),
        }
        super().__init__(policy, list(layout), _Carried(layout))
        self.contexts: Contexts | None = None
        self.ids = torch.zeros(0)

    def observe(self, state: State, transition: TensorDictBase) -> State:
        """Runs inside ``env.step``, from ``StatePrimer._step``. The collector appends this transform."""
        policy, (belief, *others) = self.acting_policy(), state
        recipe, transition = policy.recipe, transition.reshape(-1)
        assert self.contexts is not None
        following = self.contexts.after_step(
            recipe.agent().for_one_task(),
            recipe.episode_plan(),
            belief.reshape(len(transition), -1),
            policy.entries.transitions(transition),
            transition["trial_episode"].flatten().tolist(),
        )
        return following.reshape(belief.shape), *others

    @torch.no_grad()
    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        data, recipe = super()._reset(tensordict, tensordict_reset), self.acting_policy().recipe
        n, plan = data.shape.numel(), recipe.episode_plan()
        if self.contexts is None:
            self.contexts = Contexts(n)
        if len(self.ids) != n:
            self.ids = torch.tensor([uuid4().int % 2**63 for _ in range(n)])
        require_trial_length(self.container.base_env, plan.total)
        starts = None if tensordict is None else tensordict.get(self.reset_key, None)
        belief, episodes = (
            data["task_belief"].reshape(n, -1).clone(),
            data["trial_episode"].flatten().tolist(),
        )
        for env in range(n) if starts is None else starts.flatten().nonzero().flatten().tolist():
            belief[env] = self.contexts.at_start(recipe.agent().for_one_task(), plan, env, episodes[env])
        data["task_belief"] = belief.reshape(*data.shape, -1)
        return data.set(ENV_ID, self.ids.reshape(*data.shape, 1).to(belief.device, copy=True))

    def get_extra_state(self) -> dict[str, Any]:
        if "places" not in (state := super().get_extra_state()):
            return {}
        state["places"][:, 2] = 0
        return {"places": state["places"], "ids": self.ids.clone()}

    def set_extra_state(self, state: Any) -> None:
        self.ids = state.get("ids", self.ids)
        super().set_extra_state(state)


def upper_bound(env: EnvBase, key: str) -> int:
    """``TaskCycle`` gives the number of tasks, and of a trial's episodes, as its entries' upper bounds."""
    if (high := getattr(env.full_observation_spec_unbatched.get(key, None), "high", None)) is None:
        raise ValueError(
            f"The environment has no bounded entry {key!r}. To train on a family of tasks, wrap the "
            "Gymnasium environment in rl_plugins.envs.TaskCycle(env, tasks)."
        )
    return int(high)


def offer_trial_length(env: EnvBase, n_episodes: int) -> int:
    """Give ``n_episodes`` to a ``TaskCycle`` that has none of its own. Returns the number that holds."""
    if (own := upper_bound(env, "trial_episode")) != ANY_TRIAL_LENGTH:
        return own
    env.set_wrapper_attr("n_episodes", n_episodes)
    return n_episodes


def require_trial_length(env: EnvBase, n_episodes: int) -> None:
    if (own := offer_trial_length(env, n_episodes)) != n_episodes:
        raise ValueError(
            f"The TaskCycle has n_episodes={own}, but the recipe's settings make a trial of {n_episodes}. "
            "Leave n_episodes out, and it follows the settings."
        )
