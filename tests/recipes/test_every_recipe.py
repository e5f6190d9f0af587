"""What a TorchRL user can do with any recipe."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.record import CSVLogger

from rl_plugins import recipes
from rl_plugins.envs import TaskCycle
from tests.support import Toy

RECIPES = [
    name
    for name in recipes.__all__
    if isinstance(kind := getattr(recipes, name), type)
    and issubclass(kind, recipes.Recipe)
    and name != "Recipe"
]
SMALL = {"learning_starts": 10, "batch_size": 8, "train_freq": 2, "n_epochs": 1, "n_members": 2}
SMALL |= {"buffer_size": 200, "tasks_per_update": 2, "learning_rate": 1e-2}


class Family(Toy):
    def set_task(self, task):
        self.task = task


def adapts(name):
    return "latent_dim" in getattr(recipes, name).Settings.rules()


def env_for(name, observations=None, actions=None, **options):
    if actions is None and spaces.Discrete not in getattr(recipes, name).action_spaces:
        actions = spaces.Box(0, 4, (2,))
    env = Family(observations, actions, length=5)
    return GymWrapper(TaskCycle(env, [0, 1]) if adapts(name) else env, **options)


def small(name, env=None, **settings):
    kind = getattr(recipes, name)
    known = kind.Settings.rules()
    own = {key: x for key, x in SMALL.items() if key in known}
    own |= {} if "buffer_size" in known else {"n_steps": 8}
    own |= {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "total_frames": 80}
    return kind(env_for(name) if env is None else env, **own | settings)


def batches(recipe, env, n, frames=8):
    collector = Collector(env, recipe.policy, frames_per_batch=frames, auto_register_policy_transforms=True)
    return (batch.clone() for _, batch in zip(range(n), collector, strict=False))


def weights(recipe):
    return torch.cat([x.detach().flatten().float() for x in recipe.networks.parameters()])


@pytest.fixture(scope="module", params=RECIPES)
def trained(request, tmp_path_factory):
    folder, recipe = tmp_path_factory.mktemp(request.param), small(request.param)
    initial, logger = weights(recipe), CSVLogger("run", str(folder))
    recipe.trainer(40, logger=logger, progress_bar=False, save_trainer_file=folder / "checkpoint").train()
    assert recipe.progress.steps == 40 and recipe.progress.updates and not weights(recipe).equal(initial)
    return request.param, recipe, folder


def test_the_logger_gets_the_figures(trained):
    _, recipe, folder = trained
    logs = {
        name: np.loadtxt(folder / f"run/scalars/{name}.csv", delimiter=",")[-1].tolist()
        for name in ("train/n_updates", "rollout/ep_len_mean", "rollout/ep_rew_mean")
    }
    assert logs["train/n_updates"] == [40, recipe.progress.updates] and logs["rollout/ep_len_mean"] == [40, 5]


def test_a_checkpoint_resumes_exactly(trained):
    name, recipe, folder = trained
    resumed = small(name, seed=1)
    trainer = resumed.trainer(80, progress_bar=False).load_from_file(folder / "checkpoint")
    assert trainer.collected_frames == 40 and weights(resumed).equal(weights(recipe))
    torch.save(recipe.state_dict(), folder / "state.pt")
    (from_state := small(name, seed=2)).load_state_dict(torch.load(folder / "state.pt", weights_only=True))
    more, recipe.host.total_frames = list(batches(recipe, env_for(name), 2)), 80
    for each in (recipe, resumed, from_state):
        torch.manual_seed(0)
        np.random.seed(0)
        for batch in more:
            each.learn_from(batch.clone())
        assert each.progress == recipe.progress and weights(each).equal(weights(recipe))
    trainer.train()
    assert resumed.progress.steps > 80 - 16 and resumed.progress.remaining == 0


def test_evaluation_counts_whole_episodes(trained):
    name, recipe, _ = trained
    gym_env = Family(action_space=recipe.problem.action_space, length=3)
    gym_env.step = partial(pay_two, gym_env)
    returns = recipe.evaluate(GymWrapper(TaskCycle(gym_env, [0]) if adapts(name) else gym_env), 2)
    assert returns.ravel().tolist() == [6, 6]


def pay_two(env, action):
    observation, _, *others = Toy.step(env, action)
    return observation, 2.0, *others


def test_an_export_acts_as_the_policy_does(trained):
    name, recipe, _ = trained
    module = recipe.export()
    program = module.program().module()
    assert not any("target" in key for key in module.state_dict())
    collector = Collector(
        env_for(name),
        recipe.policy,
        frames_per_batch=5,
        exploration_type=ExplorationType.DETERMINISTIC,
        auto_register_policy_transforms=True,
    )
    episode = next(iter(collector))
    observer = module.observer().program().module() if adapts(name) else None
    state = module.initial_state()
    for time, step in enumerate(episode.split(1)):
        action, state = program(step["observation"], state, torch.tensor([time == 0]))
        torch.testing.assert_close(action, step["action"])
        if observer is not None:
            following = step["next"]
            state = observer(
                state, step["observation"], action, following["reward"][0], following["observation"]
            )
    assert observer is None or state[0].any()


LOAD = """
import sys, torch, onnxruntime
cases = torch.load(sys.argv[1] + "/cases.pt")
for name, (inputs, feed, action) in cases.items():
    torch.testing.assert_close(torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()(*inputs)[0], action)
    session = onnxruntime.InferenceSession(f"{sys.argv[1]}/{name}.onnx")
    found = session.run(["action"], {key: x.numpy() for key, x in feed.items()})[0]
    torch.testing.assert_close(torch.from_numpy(found), action)
assert not {"rl_plugins", "torchrl"} & sys.modules.keys()
print(len(cases), "agree")
"""


def test_exported_files_run_in_a_new_process(tmp_path):
    cases, parts = {}, spaces.Dict(cell=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,), np.float64))
    for name in ("DQN", "SAC"):
        recipe = small(name, env := env_for(name, parts))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = env.rollout(3, recipe.policy)
        (module := recipe.export()).save(tmp_path / f"{name}.pt2")
        module.to_onnx(tmp_path / f"{name}.onnx", env.reset())
        seen, is_first = (
            {key: steps[key] for key in recipe.host.entries.parts},
            torch.ones(3, dtype=torch.bool),
        )
        feed = {f"observation_{key}": part for key, part in seen.items()} | {"is_first": is_first}
        cases[name] = ((seen, (), is_first), feed, steps["action"])
        with pytest.raises(ValueError, match="NaN"):
            module(seen | {"speed": torch.full((3, 2), torch.nan)}, (), is_first)
    torch.save(cases, tmp_path / "cases.pt")
    result = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert result.stdout == "2 agree\n", result.stderr
