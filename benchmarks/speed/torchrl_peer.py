"""TorchRL's own losses, collector and buffer, used as its tutorials use them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import (
    MLP,
    EGreedyModule,
    ProbabilisticActor,
    QValueActor,
    TanhModule,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives.value import GAE

from benchmarks.speed.cases import Case
from benchmarks.speed.timing import repeat

# SB3's defaults: frames per collection, updates after each, and the largest gradient norm.
SCHEDULES = {
    "SAC": (1, 1, None),
    "TD3": (1, 1, None),
    "DQN": (4, 1, 10.0),
    "PPO": (2048, 320, 0.5),
    "A2C": (5, 1, 0.5),
}


class Agent(NamedTuple):
    env: GymEnv
    policy: nn.Module
    loss: objectives.LossModule
    updater: Any = None
    advantage: GAE | None = None


def make_agent(algorithm: str, width: int = 64) -> Agent:
    torch.manual_seed(0)
    activation = nn.Tanh if algorithm in ("PPO", "A2C") else nn.ReLU
    mlp = partial(MLP, num_cells=[width, width], activation_class=activation)
    if algorithm in ("SAC", "TD3"):
        env = GymEnv("Pendulum-v1")
        critic = ValueOperator(mlp(4, 1), ["observation", "action"])
        if algorithm == "TD3":
            actor = TensorDictSequential(
                TensorDictModule(mlp(3, 1), ["observation"], ["raw"]),
                TanhModule(["raw"], ["action"], spec=env.action_spec),
            )
            loss = objectives.TD3Loss(actor, critic, action_spec=env.action_spec)
        else:
            head = nn.Sequential(mlp(3, 2), NormalParamExtractor())
            actor = ProbabilisticActor(
                TensorDictModule(head, ["observation"], ["loc", "scale"]),
                ["loc", "scale"],
                spec=env.action_spec,
                distribution_class=TanhNormal,
                distribution_kwargs={"low": -2.0, "high": 2.0},
            )
            loss = objectives.SACLoss(actor, critic, loss_function="l2")
        return Agent(env, actor, loss, objectives.SoftUpdate(loss, tau=0.005))
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    if algorithm == "DQN":
        actor = QValueActor(mlp(4, 2), spec=env.action_spec)
        loss = objectives.DQNLoss(actor, action_space="categorical", loss_function="smooth_l1")
        policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, 0.05, 0.05))
        return Agent(env, policy, loss, objectives.HardUpdate(loss, value_network_update_interval=2500))
    logits = TensorDictModule(mlp(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
    critic = ValueOperator(mlp(4, 1))
    kind = objectives.A2CLoss
    if algorithm == "PPO":
        kind = partial(objectives.ClipPPOLoss, normalize_advantage=True)
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    return Agent(env, actor, kind(actor, critic, loss_critic_type="l2"), advantage=advantage)


def usual_update(agent: Agent, max_norm: float | None, compile: bool) -> Callable[[TensorDictBase], None]:
    optimizer = torch.optim.Adam(agent.loss.parameters(), lr=3e-4)
    forward = torch.compile(agent.loss) if compile else agent.loss

    def update(batch: TensorDictBase) -> None:
        total = sum(value for name, value in forward(batch).items() if name.startswith("loss"))
        optimizer.zero_grad()
        total.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(agent.loss.parameters(), max_norm)
        optimizer.step()
        if agent.updater is not None:
            agent.updater.step()

    return update


def training_loop(case: Case, compile: bool) -> Callable[[], None]:
    """One round of ``case``'s steps, with as many updates as SB3 takes."""
    n_frames, n_updates, max_norm = SCHEDULES[case.algorithm]
    width = case.settings.get("batch_size", 64)
    agent = make_agent(case.algorithm, width)
    update = usual_update(agent, max_norm, compile)
    sizes = {"frames_per_batch": n_frames, "total_frames": -1}
    collector = iter(Collector(agent.env, agent.policy, **sizes, auto_register_policy_transforms=False))
    size, sampler = (n_frames, SamplerWithoutReplacement()) if agent.advantage else (100_000, None)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size), sampler=sampler, batch_size=width)

    def iteration() -> None:
        frames = next(collector)
        if agent.advantage is not None:
            with torch.no_grad():
                agent.advantage(frames)
        if case.algorithm == "A2C":
            update(frames)
            return
        buffer.extend(frames)
        for _ in range(n_updates):
            update(buffer.sample())

    return repeat(iteration, case.steps_per_round // n_frames)
