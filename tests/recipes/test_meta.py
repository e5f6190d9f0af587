"""PEARL and VariBAD under TorchRL: the same training as under SB3, and trials that follow the settings."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv, default_info_dict_reader

from rl_plugins import recipes, sb3
from rl_plugins.envs import TaskCycle
from rl_plugins.modules import RegressionEncoder
from tests.meta_support import Echo, Sign
from tests.recipes.parity import Steps, assert_same_training, tensors
from tests.support import unscaled

SMALL = {"learning_starts": 12, "batch_size": 4, "tasks_per_update": 3, "policy_kwargs": {"net_arch": [4]}}
GOALS = [[0, 1], [1, 0], [-1, 0]]
UNEVEN = partial(Echo, length=lambda task: 2 + task)
both = pytest.mark.parametrize("kind", [recipes.PEARL, recipes.VariBAD])


def point(name="Point"):
    return gym.make(f"rl_plugins/{name}-v0", max_episode_steps=3)


def cycle(make=UNEVEN, tasks=(0, 1, 2), start=0, **kwargs):
    return GymWrapper(TaskCycle(make(), tasks, start=start, **kwargs))


def cycles(*args, kind=SerialEnv, **kwargs):
    return kind(2, [partial(cycle, *args, start=start, **kwargs) for start in (0, 1)])


def collector(env, policy, steps, **kwargs):
    frames = steps * env.batch_size.numel()
    return Collector(env, policy, frames_per_batch=frames, auto_register_policy_transforms=True, **kwargs)


def collect(env, recipe, steps):
    return next(iter(collector(env, recipe.policy, steps)))


def train(recipe, frames, **kwargs):
    recipe.trainer(frames, progress_bar=False, **kwargs).train()
    return recipe


class TrialSteps(Steps):
    """Adds what ``TaskCycle`` and the recipe's primer would."""

    def agent_entries(self):
        model, trial, done = self.model, self.model._trial, self.locals["dones"]
        is_first = [True] * len(done) if not self.steps else self.steps[-1]["next", "done"].flatten().numpy()
        marks = {
            "task": [list(model.train_tasks).index(task) for task in trial.tasks],
            "trial_episode": np.array([len(x) for x in trial.returns]) - done,
            "env_id": range(len(done)),
            "is_init": is_first | (trial is not getattr(self, "trial", None)) if self.steps else is_first,
        }
        self.trial, action = trial, self.locals["buffer_actions"]
        own = dict.fromkeys(["last_action", *["unclipped_action"] * (action.ndim == 2)], action)
        return own | {key: np.array(value)[:, None] for key, value in marks.items()}

    def batch(self, policy):
        batch, agent = torch.stack(self.steps, 1), policy.recipe.agent()
        return batch.update(dict(zip(agent.state_layout(), agent.initial_state(*batch.shape), strict=True)))


@pytest.mark.parametrize(
    ("name", "make", "tasks", "settings"),
    [
        ("PEARL", point, GOALS, {"context_size": 4}),
        (
            "PEARL",
            partial(point, "SparsePoint"),
            GOALS,
            {"critic_reward_key": "dense_reward", "ent_coef": 0.1},
        ),
        ("PEARL", partial(point, "DiscretePoint"), GOALS, {"base": "dqn", "reward_scale": 2.0}),
        ("VariBAD", point, GOALS, {"predicts": "both"}),
        ("VariBAD", partial(point, "DiscretePoint"), GOALS, {"encoder": "recurrent", "gradient_steps": 1}),
        ("VariBAD", UNEVEN, [0, 1, 2], {"encoder": "regression", "encoder_learning_rate": 1e-3}),
    ],
)
def test_both_hosts_train_to_the_same_weights(name, make, tasks, settings):
    settings = {"seed": 0, **SMALL, **settings}
    model = getattr(sb3, name)("MlpPolicy", make_vec_env(make, 2), tasks, device="cpu", **settings)
    env = SerialEnv(2, lambda: GymWrapper(TaskCycle(make(), tasks), categorical_action_encoding=True))
    recipe, steps = getattr(recipes, name)(env, **settings), TrialSteps(model.recipe.needs().info_keys)
    assert_same_training(
        model, recipe, lambda: zip(tensors(model.policy), tensors(recipe.networks), strict=True), 56, steps
    )


def test_pearl_follows_its_plan_of_episodes():
    settings = {"prior_episodes": 2, "posterior_episodes": 1, "rl_episodes": 2, "encoder": "deterministic"}
    env = cycle(Echo, [3, 5])
    recipe = unscaled(recipes.PEARL(env, total_frames=24, **SMALL | {"learning_starts": 99}, **settings))
    recipe.learn_from(batch := collect(env, recipe, 24))
    assert batch["task"][::4].flatten().tolist() == [0] * 5 + [1]
    assert recipe.buffer.transitions.sizes.tolist() == [20, 4]
    assert recipe.buffer.context.sizes.tolist() == [12, 4]
    steps = recipe.host.entries.transitions(batch)
    informed = [recipe.networks.encoder(steps[:n])[0] for n in (8, 12, 12)]
    assert_close(list(batch["next", "task_latent"][::4]), [*torch.zeros(2, 12), *informed, torch.zeros(12)])


@pytest.mark.parametrize("device", [None, "cpu:0"])
def test_varibad_recomputes_each_episodes_belief_with_the_present_encoder(device):
    """With another device, the collector acts with a copy of the policy."""
    env = cycle(point, GOALS)
    recipe = recipes.VariBAD(env, trial_episodes=3, **SMALL)
    source = collector(env, deepcopy(recipe.policy), 2, policy_device=device)
    batches, agent = iter(source), recipe.agent().for_one_task()
    first = next(batches).clone()
    with torch.no_grad():
        for parameter in agent.encoder.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    source.update_policy_weights_(TensorDict.from_module(recipe.policy).data)
    batch = torch.cat([first, next(batches)])
    steps = recipe.host.entries.transitions(batch)
    assert_close(batch["task_belief"][3], agent.belief_after(steps[:3]))
    assert_close(batch["next", "task_belief"][3], agent.belief_after(steps))
    assert not torch.allclose(batch["task_belief"][3], batch["next", "task_belief"][2])


def test_batches_of_several_workers_may_come_in_any_order():
    recipe = recipes.VariBAD(cycle(), total_frames=99, **SMALL | {"learning_starts": 99})
    workers = [iter(collector(cycle(start=start), recipe.policy, 5)) for start in (0, 1)]
    for worker in (0, 1, 1, 0, 1, 0):
        recipe.learn_from(next(workers[worker]))
    assert sorted(recipe.buffer.lengths) == [4, 6, 6, 8]
    batch = recipe.buffer.sample(30, 1)
    for rows, mask in zip(batch["context", "observation"], batch["context_mask"], strict=True):
        tasks, _, steps = rows[mask].long().T.tolist()
        assert set(tasks) == {tasks[0]} and steps == [*range(2 + tasks[0])] * 2


@pytest.mark.parametrize(("chance", "distinct"), [(0, 4), (1, 1)])
def test_the_warm_up_repeats_actions_over_the_whole_range(chance, distinct):
    env = cycle(partial(Echo, spaces.Box(10, 20, (1,))))
    batch = collect(env, recipes.VariBAD(env, seed=0, warmup_repeat=chance, **SMALL), 12)
    episodes = batch["action"].reshape(3, 4)
    assert [len(set(each)) for each in episodes.tolist()] == [distinct] * 3 and episodes[:, 0].diff().all()
    assert_close(batch["action"], 15 + 5 * batch["unclipped_action"])


@both
def test_evaluation_gives_each_task_its_own_trial(kind):
    recipe = kind(cycle(), **SMALL)
    for env in (cycle(tasks=[5, 1, 3]), cycles(UNEVEN, [5, 1, 3]), cycle(tasks=[5, 1, 3], n_episodes=3)):
        assert recipe.evaluate(env, 2).tolist() == [[35, 35], [3, 3], [15, 15]]
    with pytest.raises(ValueError, match="end after 1 episodes"):
        recipe.evaluate(cycle(n_episodes=1), 2)


def test_evaluation_adapts_as_sb3s_does():
    for name, options in (("VariBAD", {}), ("PEARL", {"sample_latent": False})):
        model = getattr(sb3, name)("MlpPolicy", Sign(), [1, -1], seed=1, **SMALL | {"policy_kwargs": None})
        recipe = getattr(recipes, name)(cycle(Sign, [1, -1]))
        for theirs, ours in zip(tensors(model.policy), tensors(recipe.networks), strict=True):
            ours.data.copy_(theirs)
        expected = sb3.evaluate_adaptation(model, Sign(), [1, -1], 3, **options)
        assert np.abs(expected[:, 1] - expected[:, 0]).min() > 1e-4
        np.testing.assert_allclose(recipe.evaluate(cycle(Sign, [1, -1]), 3, **options), expected, atol=1e-5)

        # Sign's observation never changes, so with a frozen belief every step pays the same.
        belief = model.adapt(Sign(), 1, 1, **options)
        paid = 5 * model.predict(np.zeros(1, np.float32), belief, deterministic=True)[0][0]
        frozen, options = [expected[0, 0], paid, paid], options | {"adaptation_episodes": 1}
        assert abs(expected[0, 2] - paid) > 1e-5
        np.testing.assert_allclose(
            sb3.evaluate_adaptation(model, Sign(), [1], 3, **options)[0], frozen, atol=1e-6
        )
        np.testing.assert_allclose(recipe.evaluate(cycle(Sign, [1]), 3, **options)[0], frozen, atol=1e-6)


@pytest.mark.parametrize("name", ["PEARL", "VariBAD"])
def test_updates_wait_for_no_trial_or_episode_to_end(name):
    make = partial(Echo, length=lambda task: 18)
    model = getattr(sb3, name)("MlpPolicy", make_vec_env(make, 2), [0, 1], seed=0, device="cpu", **SMALL)
    recipe = getattr(recipes, name)(cycles(make, [0, 1]), seed=0, **SMALL)
    assert_same_training(
        model,
        recipe,
        lambda: zip(tensors(model.policy), tensors(recipe.networks), strict=True),
        40,
        TrialSteps(()),
    )
    assert model._n_updates == recipe.progress.updates == 8  # 2 at each of steps 16, 24, 32 and 40


class Picture(Echo):
    """A Dict with an image. Only one action is valid, and it changes at each step."""

    def __init__(self):
        super().__init__(spaces.Discrete(3))
        parts = {"image": spaces.Box(0, 255, (5, 5, 3), np.uint8), "action_mask": spaces.MultiBinary(3)}
        self.observation_space = spaces.Dict(parts | {"arm": spaces.Dict(angle=spaces.Box(-9, 9, (1,)))})

    def observe(self):
        mask, image = np.eye(3, dtype=np.int8)[self.t % 3], np.full((5, 5, 3), self.task, np.uint8)
        return {"image": image, "action_mask": mask, "arm": {"angle": np.float32([self.t])}}

    def step(self, action):
        assert action == self.t % 3
        return super().step(int(action))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (recipes.PEARL, {"base": "dqn", "context_size": 2}),
        (recipes.PEARL, {"action_mask_key": "action_mask", "context_size": 2}),
        (recipes.VariBAD, {"warmup_repeat": 1.0}),
    ],
)
def test_dicts_images_and_masks(kind, settings):
    recipe = train(kind(cycles(Picture), **SMALL, **settings), 32)
    assert recipe.progress.updates >= 4 and np.isfinite(list(recipe.host.logs().values())).all()
    assert recipe.evaluate(cycle(Picture, [2]), 1).tolist() == [[8]]


class Actor(nn.Linear):
    def forward(self, observation, latent):
        mean = super().forward(torch.cat([observation, latent], -1))
        return mean, torch.ones_like(mean)


def test_your_own_networks_train():
    own = {"encoder": RegressionEncoder(3, 1, 2, [4]), "actor": Actor(3 + 2 * 2, 1)}
    before = deepcopy(own)
    train(recipes.VariBAD(cycle(), networks=own, **SMALL), 24)
    for name, network in own.items():
        assert not any(map(torch.equal, network.parameters(), before[name].parameters()))


class Dense(Echo):
    def step(self, action):
        return *super().step(action)[:-1], {"dense": np.float32(-1)}


def test_the_critics_reward_comes_from_an_info_reader():
    env = cycle(Dense).set_info_dict_reader(default_info_dict_reader(["dense"]))
    batch = train(recipes.PEARL(env, critic_reward_key="dense", **SMALL), 16).last_batch
    assert (batch["next", "critic_reward"] == -1).all() and (batch["context", "next", "reward"] >= 0).all()


@both
def test_a_checkpoint_within_an_episode_loses_nothing(kind, tmp_path):
    env = cycles()
    first, second = (kind(env, total_frames=50, **SMALL) for _ in range(2))
    early, late = collect(env, first, 25).split([13, 12], 1)
    first.learn_from(early)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for recipe in (first, second):
        torch.manual_seed(0)
        recipe.learn_from(late)
    assert len(second.buffer) == len(first.buffer) > 40
    assert_close(second.networks.state_dict(), first.networks.state_dict(), atol=0, rtol=0)


def test_a_restored_collector_starts_its_trials_again():
    recipe = recipes.VariBAD(cycles(point, GOALS), **SMALL)
    first, second = (collector(cycles(point, GOALS), recipe.policy, 10) for _ in range(2))
    last = next(iter(first))[:, -1]
    second.load_state_dict(first.state_dict())
    start = next(iter(second))[:, 0]
    assert last["trial_episode"].all() and not start["trial_episode"].any() and not start["task_belief"].any()
    assert start["task"].flatten().tolist() == [1, 2] and start["env_id"].equal(last["env_id"])


def test_worker_processes_follow_the_plan_and_get_the_weights(forkserver):
    env = cycles(point, GOALS, kind=partial(ParallelEnv, mp_start_method="fork"))
    assert train(recipes.VariBAD(env, **SMALL), 32).buffer.lengths.tolist() == [6] * 4
    recipe = recipes.VariBAD(cycle(point, GOALS), **SMALL)
    sizes = {"num_collectors": 2, "sync": True, "frames_per_batch": 8}
    workers = Collector(
        partial(cycle, point, GOALS), recipe.policy, auto_register_policy_transforms=True, **sizes
    )
    assert train(recipe, 32, collector=workers).buffer.lengths.tolist() == [6] * 4


def test_bad_set_ups_are_named():
    with pytest.raises(ValueError, match="TaskCycle"):
        recipes.PEARL(GymWrapper(point()))
    with pytest.raises(ValueError, match=r"n_episodes=3, but.*trial of 2"):
        recipes.VariBAD(cycle(n_episodes=3))
    with pytest.raises(ValueError, match=r"n_episodes=2, but.*trial of 3"):
        collect(cycle(n_episodes=2), recipes.PEARL(cycle(n_episodes=3)), 1)
    with pytest.raises(ValueError, match=r"kl_coef.*would do nothing"):
        recipes.VariBAD(cycle(), kl_coef=1.0)
    with pytest.raises(ValueError, match="not your own"):
        recipes.VariBAD(cycle(), latent_dim=2, networks={"encoder": RegressionEncoder(3, 1, 2)})
