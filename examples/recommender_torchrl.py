"""An ensemble that scores a changing, padded set of candidates, through TorchRL."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv

from rl_plugins.data import BootstrapMask
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import CandidateScorer, EnsembleQNetwork, MemberPerEpisode
from rl_plugins.objectives import EnsembleDQNLoss

SESSION, MEMBERS = 10, 20


def main(steps: int = 10_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    env = GymEnv("rl_plugins/Recommender-v0", categorical_action_encoding=True)
    env.set_seed(0)
    # One score from two features of the item and two of the user.
    scorer = CandidateScorer(EnsembleQNetwork(in_features=4, n_actions=1, n_members=MEMBERS))
    network = TensorDictModule(scorer, ["candidates", "action_mask", "user"], ["action_value"])
    actor = TensorDictSequential(network, MemberPerEpisode(env.action_spec, action_mask_key="action_mask"))
    collector = Collector(
        env, actor, frames_per_batch=SESSION, total_frames=steps, auto_register_policy_transforms=True
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), transform=BootstrapMask(MEMBERS, 0.5))

    loss = EnsembleDQNLoss(network, action_mask_key="action_mask")
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=25), compile=compile)
    subscribed = []
    for session in collector:
        subscribed.append(float(session["next", "reward"].sum() > 0.5))
        buffer.extend(session)
        for _ in range(3):
            learner.update(buffer.sample(128))
    collector.shutdown()
    print(f"{torch.tensor(subscribed[-100:]).mean():.0%} of the last users subscribed")


if __name__ == "__main__":
    main()
