"""One policy shared by three agents in a nested group: by PPO, by options or by an ensemble.

The first agent finishes before the others.
"""

import sys

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import LossModule

from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork, MemberPerEpisode, OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import ClipPPOLoss, EnsembleDQNLoss, ProximalOptionCriticLoss

DISTANCES = (2, 5, 6)
TIME_LIMIT = 20
POSITION, ACTION = ("agents", "position"), ("agents", "action")


class Homing(EnvBase):
    """Agents on a line step left or right until they reach 0, from either side, and pay for each step.

    An agent that is home stays in the batch, with ``active`` false, until the episode ends for all.
    """

    def __init__(self, n_envs: int) -> None:
        super().__init__(batch_size=[n_envs])
        shape = (n_envs, len(DISTANCES))

        def group(**specs: object) -> Composite:
            return Composite(agents=Composite(specs, shape=shape), shape=[n_envs])

        def endings(*batch: int) -> dict[str, Binary]:
            return {name: Binary(1, (*batch, 1), dtype=torch.bool) for name in ("done", "terminated")}

        self.observation_spec = group(
            position=Unbounded((*shape, 1)), active=Binary(1, (*shape, 1), dtype=torch.bool)
        ).set("time", Unbounded((n_envs, 1), dtype=torch.long))
        self.action_spec = group(action=Categorical(2, shape))
        self.reward_spec = group(reward=Unbounded((*shape, 1)))
        # Only the flags at the root reset an environment.
        self.done_spec = group(**endings(*shape)).update(endings(n_envs))

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        state = self.observation_spec.zero()
        side = torch.randint_like(state["agents", "position"], 2) * 2 - 1
        state["agents", "position"] = side * torch.tensor(DISTANCES).unsqueeze(-1)
        state["agents", "active"].fill_(True)
        return state

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        agents, time = tensordict["agents"], tensordict["time"] + 1
        position = agents["position"] + agents["active"] * (2 * agents["action"].unsqueeze(-1) - 1)
        home, late = position == 0, time >= TIME_LIMIT
        following = TensorDict(
            position=position,
            active=~home,
            reward=-0.1 * agents["active"],
            terminated=home,
            done=home | late.unsqueeze(-1),
            batch_size=agents.shape,
        )
        return TensorDict(
            agents=following,
            time=time,
            terminated=home.all(1),
            done=home.all(1) | late,
            batch_size=self.batch_size,
        )

    def _set_seed(self, seed: int | None) -> None:
        torch.manual_seed(seed)


def ppo(env: Homing) -> tuple[TensorDictModuleBase, LossModule]:
    actor = ProbabilisticActor(
        TensorDictModule(MLP(1, 2, num_cells=[32]), [POSITION], [("agents", "logits")]),
        {"logits": ("agents", "logits")},
        [ACTION],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(1, 1, num_cells=[32]), [POSITION], [("agents", "state_value")])
    return actor, ClipPPOLoss(actor, critic, normalize_advantage=True)


def options(env: Homing) -> tuple[TensorDictModuleBase, LossModule]:
    """Each agent follows its own option."""
    network = OptionCriticNetwork(1, 2, n_options=2, hidden=[32], in_key=POSITION)
    actor = OptionCriticActor(network, env.full_action_spec[ACTION], eps_init=0.3, action_key=ACTION)
    return actor, ProximalOptionCriticLoss(network, normalize_advantage=True)


def ensemble(env: Homing) -> tuple[TensorDictModuleBase, LossModule]:
    """Each agent follows its own member."""
    cell, values, reach = ("agents", "cell"), ("agents", "action_value"), max(DISTANCES) + TIME_LIMIT
    members = EnsembleQNetwork(2 * reach + 1, 2, n_members=8, hidden=[32], prior_scale=0.1, index_input=True)
    network = TensorDictSequential(
        TensorDictModule(lambda position: position[..., 0].long() + reach, [POSITION], [cell]),
        TensorDictModule(members, [cell], [values]),
    )
    rule = MemberPerEpisode(env.full_action_spec[ACTION], action_value_key=values, action_key=ACTION)
    return TensorDictSequential(network, rule), EnsembleDQNLoss(network, bootstrap=False)


ALGORITHMS = {"ppo": ppo, "options": options, "ensemble": ensemble}


def main(steps: int = 15_360, compile: bool = True, algorithm: str = "ppo", seed: int = 0) -> list[float]:
    env = Homing(n_envs=32)
    env.set_seed(seed)
    actor, loss = ALGORITHMS[algorithm](env)
    loss.set_group("agents")
    # The steps of an agent that has finished count for nothing: not in a loss, a return or a statistic.
    loss.loss_mask_key = ("agents", "active")
    on_policy = hasattr(loss, "add_advantages")
    updater = None if on_policy else TargetUpdate(loss, interval=10)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    learner = Learner(loss, optimizer, target_updater=updater, compile=compile)
    collector = Collector(
        env, actor, frames_per_batch=1024, total_frames=steps, auto_register_policy_transforms=True
    )
    for rollout in collector:
        if on_policy:
            loss.add_advantages(rollout)
        for _ in range(10):
            learner.update(rollout)

    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        episodes = collector.env.rollout(TIME_LIMIT, actor)
    collector.shutdown()
    taken = episodes["agents", "active"].sum(1).float().mean(0).flatten().tolist()
    print(f"Steps that each agent took to get home: {taken} (optimum {list(DISTANCES)})")
    return taken


if __name__ == "__main__":
    main(algorithm=sys.argv[1] if len(sys.argv) > 1 else "ppo")
