"""How well a belief locates the hidden goal of Meta-World's push, apart from any policy.

Meta-World's scripted policy pushes the puck toward random places. An encoder trains on the trials of the 50
training goals, and kernel ridge regression maps its belief after a trial to the goal. The scores are that
estimate's mean distance from the goal, in cm, on new trials. The variant ``told`` is privileged: its encoder
trains on the goals themselves.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from metaworld.policies import SawyerPushV3Policy
from sklearn.kernel_ridge import KernelRidge
from torch import Tensor

from benchmarks.common import parser, report
from benchmarks.ml1 import PROBLEMS, make
from rl_plugins.modules import FactorEncoder, RegressionEncoder

ENCODERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "factor": (FactorEncoder, {"predicts": "both"}),
    "factor-reward": (FactorEncoder, {}),
    "regression": (RegressionEncoder, {}),
    "told": (FactorEncoder, {}),
}
STATE, ACTION, EPISODE, UPDATES, RATE = 39, 4, 75, 2500, 5e-3
LOWEST_GOAL, HIGHEST_GOAL, GOAL_UNIT = (-0.1, 0.8, 0.015), (0.1, 0.9, 0.015), 5  # m, m and cm
TASKS = [*range(50)] * 7 + [*range(50, 100)] * 2
SEEN, SCORED = slice(300), {"training_goals": slice(300, 350), "test_goals": slice(350, None)}


@cache
def trials(seed: int) -> tuple[Tensor, Tensor]:
    """The encoders' rows for two episodes on each of ``TASKS``, and the goals about their centre."""
    env, policy, rng = make(PROBLEMS["push"], seed), SawyerPushV3Policy(), np.random.default_rng(seed)
    steps, goals = [], []
    for task in TASKS:
        for step in range(2 * EPISODE):
            if step % EPISODE == 0:
                state = env.reset(options={"task": task})[0]
            if step % (EPISODE // 3) == 0:
                aim = rng.uniform(LOWEST_GOAL, HIGHEST_GOAL)
            action = policy.get_action(np.append(state[:-3], aim)).clip(-1, 1)
            action = (action + 0.2 * rng.standard_normal(ACTION)).clip(-1, 1).astype(np.float32)
            following, reward, *_ = env.step(action)
            steps.append(np.r_[state, action, reward, following - state])
            state = following
        goals.append(env.unwrapped._arm._target_pos[:2] * 100 / GOAL_UNIT)
    rows = torch.tensor(np.array(steps, np.float32)).unflatten(0, (len(TASKS), -1))
    spread, centre = torch.std_mean(rows[SEEN, :, :STATE], (0, 1))
    rows[..., :STATE] -= centre
    for part in (slice(STATE), slice(-STATE, None)):
        rows[..., part] /= spread.clamp_min(1e-2)
    places = torch.tensor(np.array(goals, np.float32))
    return rows, places - places[SEEN].mean(0)


def run(variant: str, seed: int, **settings: Any) -> dict[str, float]:
    (rows, goals), (kind, own) = trials(seed), ENCODERS[variant]
    torch.manual_seed(seed)
    encoder = kind(STATE, ACTION, **own | settings)
    head = torch.nn.Linear(encoder.latent_dim, 2)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, UPDATES)
    for _ in range(UPDATES):
        chosen, steps = torch.randint(SEEN.stop, (8,)), torch.randint(2 * EPISODE, (8, 32))
        batch, mask = encoder.read(rows[chosen])
        encoder.track(batch, mask)
        beliefs = encoder.beliefs(encoder.prior_belief(8), batch, mask, steps[:, :4] + 1)
        if variant == "told":
            error = (head(encoder.posterior(beliefs)[0]) - goals[chosen, None]).norm(dim=-1)
        else:
            error = encoder.prediction_error(beliefs, batch.take_along_dim(steps[..., None], 1))
        optimizer.zero_grad()
        error.mean().backward()
        optimizer.step()
        schedule.step()
    latent = encoder.eval()(rows)[0].detach()
    latent = (latent - latent[SEEN].mean(0)) / latent[SEEN].std(0)
    probe = KernelRidge(alpha=0.3, kernel="rbf", gamma=0.3 / encoder.latent_dim).fit(
        latent[SEEN], goals[SEEN]
    )
    errors = GOAL_UNIT * np.linalg.norm(probe.predict(latent) - goals.numpy(), axis=-1)
    guess = GOAL_UNIT * goals[SCORED["test_goals"]].norm(dim=-1).mean()
    return {name: float(errors[part].mean()) for name, part in SCORED.items()} | {"guessing": float(guess)}


if __name__ == "__main__":
    report(parser(__doc__, list(ENCODERS)).parse_args(), run)
