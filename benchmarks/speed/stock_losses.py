"""``Learner`` on TorchRL's own losses, against the usual eager loop: 64 x 64 networks, batches of 64."""

from functools import partial

import torch

from benchmarks.speed.timing import Options, interleave, print_milliseconds, repeat
from benchmarks.speed.torchrl_peer import SCHEDULES, make_agent, usual_update
from rl_plugins.learner import Learner

UPDATES = 100


def main(options: Options) -> None:
    for row in options.chosen(["SAC", "DQN", "TD3", "PPO"]):
        usual, ours, max_norm = make_agent(row), make_agent(row), SCHEDULES[row][2]
        with torch.no_grad():
            batch = usual.env.rollout(64, usual.policy, break_when_any_done=False).contiguous()
            if usual.advantage is not None:
                usual.advantage(batch)
        optimizer = torch.optim.Adam(ours.loss.parameters(), lr=3e-4)
        learner = Learner(
            ours.loss, optimizer, max_grad_norm=max_norm, target_updater=ours.updater, compile=True
        )
        updates = {"usual loop": usual_update(usual, max_norm, compile=False), "Learner": learner.update}
        contenders = {name: repeat(partial(x, batch.clone()), UPDATES) for name, x in updates.items()}
        print_milliseconds(row, interleave(contenders, UPDATES, options.rounds), ("usual loop", "Learner"))
