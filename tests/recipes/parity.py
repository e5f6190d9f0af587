"""Giving a recipe under TorchRL the weights, transitions and random draws that an SB3 model had."""

from contextlib import ExitStack, contextmanager
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from tensordict import TensorDict

from rl_plugins.data.transitions import Transitions


@contextmanager
def same_draws(recipe):
    """Acting draws differently in the two hosts. So seed anew before each call that trains or stores."""
    calls = {}

    def reseeding(name, method):
        def call(*args, **kwargs):
            calls[name] = calls.get(name, 0) + 1
            torch.manual_seed(calls[name])
            np.random.seed(calls[name])
            return method(*args, **kwargs)

        return call

    with ExitStack() as stack:
        seeded = [(recipe, name) for name in ("update", "on_step", "keep_constraints")]
        for owner, name in (*seeded, (Transitions, "add")):
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, reseeding(name, getattr(owner, name))))
        yield


class Steps(BaseCallback):
    """Keeps a model's steps as a TorchRL collector would give them."""

    def __init__(self, info_keys=()):
        super().__init__()
        self.steps, self.info_keys = [], info_keys

    def agent_entries(self):
        """What ``recipe.policy`` would have written beside the action."""
        entries = {key: self.model._last_columns[key] for key in self.model.recipe.agent().column_keys}
        if self.locals["buffer_actions"].dtype.kind == "f":
            entries["unclipped_action"] = self.locals["buffer_actions"]
        return entries

    def _on_step(self):
        found, infos = self.locals, self.locals["infos"]
        following, done = deepcopy(found["new_obs"]), found["dones"]
        parts = following if isinstance(following, dict) else {"observation": following}
        for env in np.flatnonzero(done):
            final = infos[env]["terminal_observation"]
            for key, part in parts.items():
                part[env] = final[key] if isinstance(final, dict) else final
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        outcome = {"reward": found["rewards"], "done": done, "terminated": done & ~truncated}
        following = parts | {key: value[:, None] for key, value in outcome.items()}
        following |= {key: np.array([info[key] for info in infos]) for key in self.info_keys}
        before = self.model._last_obs
        step = before if isinstance(before, dict) else {"observation": before}
        step = step | {"action": found["actions"], "next": following} | self.agent_entries()
        self.steps.append(TensorDict(step, [len(done)]).clone())
        return True

    def batch(self, policy):
        """The parts of the agent's state that were not kept are zero: no loss reads them."""
        batch = torch.stack(self.steps, 1)
        state = policy.recipe.agent().initial_state(*batch.shape)
        for key, zeros in zip(policy.state_keys, state, strict=True):
            batch.setdefault(key, zeros)
        return batch


def tensors(module):
    return [*module.parameters(), *module.buffers()]


@torch.no_grad()
def assert_same_training(model, recipe, pairs, n_steps, steps=None, batch_size=7):
    """``pairs()`` gives each tensor of the model with the recipe's. Batches need not line up with updates."""
    initial, steps = [], steps or Steps()
    for theirs, ours in pairs():
        initial.append(ours.copy_(theirs.reshape(ours.shape)).clone())
    with torch.enable_grad():
        with same_draws(model.recipe):
            model.learn(n_steps, steps)
        recipe.host.total_frames = n_steps
        with same_draws(recipe):
            for batch in steps.batch(recipe.policy).split(batch_size, 1):
                recipe.learn_from(batch)
            recipe.host.finish()
    assert recipe.progress.updates == model._n_updates > 2
    assert (
        max(
            float((ours.float() - x.float()).abs().max())
            for (_, ours), x in zip(pairs(), initial, strict=True)
        )
        > 1e-3
    )
    for theirs, ours in pairs():
        torch.testing.assert_close(ours, theirs.reshape(ours.shape), atol=2e-5, rtol=1e-4)
