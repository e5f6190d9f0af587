"""Record an SB3 agent on four rooms, then train a TorchRL DQN from the files alone."""

import tempfile

import torch
from stable_baselines3.common.env_util import make_vec_env
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.envs import GymEnv

from rl_plugins.builders import build_dqn
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import DQNLoss
from rl_plugins.recording import load_recording
from rl_plugins.sb3 import A2C, VecRecorder

ENV_ID = "rl_plugins/FourRooms-v0"


def main(steps: int = 40_000, compile: bool = True, updates: int = 4000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recorded = VecRecorder(make_vec_env(ENV_ID, 8), folder, capacity=steps)
        A2C("MlpPolicy", recorded, seed=0).learn(steps)
        recorded.close()

        buffer = ReplayBuffer(storage=TensorStorage(load_recording(folder)))
        env = GymEnv(ENV_ID, categorical_action_encoding=True)
        env.set_seed(0)
        _, actor = build_dqn(env)
        loss = DQNLoss(actor, double_dqn=True).make_value_estimator(gamma=0.9)
        optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
        learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=50), compile=compile)
        for _ in range(updates):
            learner.update(buffer.sample(256))

        with torch.no_grad():
            lengths = [len(env.rollout(50, actor)) for _ in range(10)]
        print(
            f"After {updates} batches of {len(buffer)} recorded steps, episodes last {lengths} (at most 50)"
        )


if __name__ == "__main__":
    main()
