"""The same promises on a GPU."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, GymWrapper

from benchmarks import hosts
from benchmarks.goal_changes import Rooms
from rl_plugins import data, modules, recipes, sb3
from rl_plugins._util.tensors import as_tensor
from rl_plugins.envs import TaskCycle
from rl_plugins.learner import Learner, NonFiniteError, TargetUpdate
from rl_plugins.objectives import EnsembleDQNLoss
from tests.objectives.test_contract import CASES, constant_noise
from tests.sb3.test_contract import IMAGE, SETTINGS, brightness, make, toy
from tests.support import snapshot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled_on_the_gpu_agrees_with_eager_on_the_cpu(case, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", constant_noise)

    def learner(device):
        loss = case.loss(to=device)
        optimizer = torch.optim.Adam(loss.parameters(), 1e-2, eps=1e-4)
        updater = case.updater(loss)
        return Learner(loss, optimizer, max_grad_norm=0.5, target_updater=updater, compile=device == "cuda")

    cpu, gpu = learner("cpu"), learner("cuda")
    for _ in range(6):
        batch = case.batch()
        assert gpu.update(batch.cuda()).loss == pytest.approx(cpu.update(batch).loss, rel=1e-3, abs=1e-5)
    batch["observation"][0] = torch.nan
    with pytest.raises(NonFiniteError):
        gpu.update(batch.cuda())
    assert_close(snapshot(gpu.loss), snapshot(cpu.loss), atol=1e-4, rtol=1e-4, check_device=False)
    assert gpu.n_graphs == 1


@pytest.mark.filterwarnings("error:The compiled update runs without a CUDA graph")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_update_never_waits_for_the_gpu_and_a_compiled_one_is_a_cuda_graph(case, compile):
    loss = case.loss(to="cuda")
    optimizer = torch.optim.Adam(loss.parameters(), fused=True)
    learner = Learner(loss, optimizer, max_grad_norm=0.5, target_updater=case.updater(loss), compile=compile)
    batches = [case.batch().cuda() for _ in range(5)]
    for batch in batches[:3]:
        learner.update(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches[3:]:
            learner.update(batch, wait=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(set(learner.wait())) == 2


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_sb3_trains_compiled_and_loads_on_either_device(algorithm, policy, tmp_path):
    env = make_vec_env(toy(algorithm, IMAGE if policy == "CnnPolicy" else None), 2)
    features = {"gp_features": brightness} if algorithm is sb3.GPBoundedDQN and policy == "CnnPolicy" else {}
    model = make(algorithm, env, policy, device="cuda", compile=True, **features).learn(64)
    assert model.learner.n_graphs == 1
    model.save(tmp_path / "model")
    for device in ("cpu", "cuda"):
        loaded = algorithm.load(tmp_path / "model", env, device, compile=False)
        assert_close(snapshot(loaded.policy), snapshot(model.policy), check_device=False)
        assert loaded.learn(32).learner.n_updates > 0


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_an_export_acts_on_the_cpu_as_its_model_does_on_the_gpu(algorithm):
    model = make(algorithm, device="cuda").learn(64)
    observation, module = model.env.reset(), model.export()
    expected = model.predict(observation, deterministic=True)[0]
    action = module(torch.from_numpy(observation), module.initial_state(2), torch.ones(2, dtype=torch.bool))[
        0
    ]
    assert action.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", [algorithm.__name__ for algorithm in SETTINGS])
def test_a_recipe_trains_and_its_state_loads_on_the_cpu(name):
    def build(device):
        settings = {key: x for key, x in SETTINGS[getattr(sb3, name)].items() if key != "train_tasks"}
        if name in ("PEARL", "VariBAD"):
            env = GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), [[1, 0], [0, 1]]))
        else:
            env = hosts.torchrl_env("Pendulum-v1" if name in ("SAC", "XQC") else "CartPole-v1")
        return getattr(recipes, name)(env, seed=0, device=device, **settings)

    recipe, loaded = hosts.train(build("cuda"), 64), build("cpu")
    loaded.load_state_dict(recipe.state_dict())
    assert_close(snapshot(loaded.networks), snapshot(recipe.networks), check_device=False)
    assert hosts.train(loaded, 96).progress.updates > recipe.progress.updates > 0


@pytest.mark.parametrize("host", ["sb3", "torchrl"])
def test_goals_solve_a_new_task(host):
    build = partial(hosts.build, host, "OptionDQN", seed=0, device="cuda", learning_starts=16, gamma=0.9)
    first = hosts.train(build(partial(Rooms, ["S.#.", "...."]), discover="goals"), 240)
    paid = partial(Rooms, ["S.#$", "...."])
    second = hosts.train(build(paid, options=first.learned_options()), 160)
    assert hosts.evaluate(second, paid, 1).tolist() == [1]


def test_safe_acting_with_masks():
    keys = {"action_mask_key": "action_mask", "candidate_key": "candidates"}
    env = gym.make("rl_plugins/Recommender-v0")
    model = make(
        sb3.GPBoundedDQN, env, "MultiInputPolicy", device="cuda", act="safe", safety_threshold=0, **keys
    )
    buffer = model.learn(40).replay_buffer
    assert np.take_along_axis(buffer.observations["action_mask"], buffer.actions, -1)[:40].all()


@pytest.mark.parametrize("compile", [False, True])
def test_constraints(compile, tmp_path):
    constraints = [sb3.Limit("cost"), sb3.Budget("energy", 0.1)]
    settings = {"constraints": constraints, "learning_starts": 40, "device": "cuda", "compile": compile}
    model = sb3.XQC("MultiInputPolicy", env := gym.make("rl_plugins/HeatedTank-v0"), **settings).learn(60)
    model.save(tmp_path / "model")
    observation, loaded = env.reset()[0], sb3.XQC.load(tmp_path / "model", device="cpu")
    alarms = [x.predict(observation, deterministic=True, return_alarm=True)[2] for x in (model, loaded)]
    assert alarms[0].margin == pytest.approx(alarms[1].margin, abs=1e-3)
    assert alarms[0].margin != 0


def test_a_torchrl_pipeline():
    env, model = GymEnv("CartPole-v1", device="cuda"), modules.RewardModel(4, 2)
    heads = modules.EnsembleQNetwork(4, 2, 2, copies=3).cuda()
    network = TensorDictModule(heads, ["observation"], ["action_value"])
    actor = TensorDictSequential(network, modules.SelectBound(), modules.MemberPerEpisode(env.action_spec))
    transforms = data.BootstrapMask(2, copies=3), data.NStep(2, 0.99), data.GPRewardBounds(model, n_members=2)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(99, device="cuda"),
        sampler=data.PrioritizedSampler(99),
        transform=Compose(*transforms),
    )
    loss = EnsembleDQNLoss(network)
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), target_updater=TargetUpdate(loss))
    for frames in Collector(
        env, actor, frames_per_batch=20, total_frames=60, auto_register_policy_transforms=True
    ):
        buffer.extend(frames)
        batch = buffer.sample(16)
        learner.update(batch)
        buffer.update_tensordict_priority(batch)
    assert batch["td_error"].is_cuda and batch["priority_weight"].min() < 1


@pytest.mark.filterwarnings("error:The compiled .* runs without a CUDA graph")
@pytest.mark.parametrize("algorithm", [sb3.SAC, sb3.XQC, sb3.PPO, sb3.OptionCritic])
def test_captured_acting_follows_the_weights_and_draws_new_numbers(algorithm):
    model = make(algorithm, device="cuda", compile=True, learning_rate=1e-2, gamma=0.5).learn(32)
    state, starts = model._last_state, np.ones(2, bool)
    assert len({model._act(state, starts).actions.tobytes() for _ in range(50)}) > 1
    assert np.mean([episode["r"] for episode in list(model.learn(400).ep_info_buffer)[-5:]]) > 4.5


def test_an_upload_does_not_wait_and_leaves_the_array_free():
    array = np.ones(2**20, np.float32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tensor = as_tensor(array, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    array[:] = 0
    assert tensor.all()
