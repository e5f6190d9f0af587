"""The online one-step actor-critic on CartPole, through TorchRL: one update for each step."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ValueEstimators

from rl_plugins.learner import Learner
from rl_plugins.objectives import A2CLoss


def main(steps: int = 30_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))

    loss = A2CLoss(actor, critic, entropy_coeff=0.0, critic_coeff=10.0, loss_critic_type="l2")
    loss.make_value_estimator(ValueEstimators.TD0, gamma=0.98)
    # With so large an eps, steps grow with the TD error, and the critic learns faster than the actor.
    optimizer = torch.optim.RMSprop(loss.parameters(), lr=2e-3, eps=10.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    learner = Learner(loss, optimizer, scheduler=scheduler, compile=compile)
    collector = Collector(
        env, actor, frames_per_batch=1, total_frames=steps, auto_register_policy_transforms=False
    )
    for step in collector:
        learner.update(step)

    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        print("Mean return:", sum(len(env.rollout(500, actor)) for _ in range(5)) / 5)
    collector.shutdown()


if __name__ == "__main__":
    main()
