"""A variant from outside the package, in both hosts and on the command line."""

import math
import sys

import pytest
import torch
from torchrl.envs import GymWrapper

from examples.mellowmax import Mellowmax, MellowmaxDQN
from rl_plugins import recipes
from rl_plugins._util.batch import as_tensordict
from rl_plugins.zoo import main
from tests.support import Toy

SMALL = {
    "learning_starts": 4,
    "batch_size": 8,
    "train_freq": 1,
    "seed": 0,
    "loss_function": "l2",
    "gamma": 0.5,
}


def assert_mellowmax(recipe, update, omega):
    """The loss of an update that moves nothing, against the paper's formula."""
    recipe.settings.learning_rate = 0.0
    update()
    batch, networks = as_tensordict(recipe.last_batch), recipe.networks
    following = batch["next"]
    soft = ((omega * networks.q_net_target(following["observation"])).logsumexp(-1) - math.log(2)) / omega
    target = following["reward"].flatten() + 0.5 * ~following["terminated"].flatten() * soft
    chosen = networks.q_net(batch["observation"]).gather(-1, batch["action"].reshape(-1, 1)).flatten()
    assert recipe.last_update.loss == pytest.approx((chosen - target).square().mean().item(), rel=1e-4)


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.parametrize("host", ["sb3", "torchrl"])
def test_the_target_is_the_variants_and_follows_its_setting(host, compile, tmp_path):
    settings = {**SMALL, "omega": 2.0, "compile": compile, "learning_rate": 0.0}
    if host == "sb3":
        MellowmaxDQN("MlpPolicy", Toy(), **settings).save(tmp_path / "model")
        model = MellowmaxDQN.load(tmp_path / "model", Toy(), "cpu").learn(12)
        recipe = model.recipe
    else:
        (first := Mellowmax(GymWrapper(Toy()), **settings)).trainer(12, progress_bar=False).train()
        (recipe := Mellowmax(GymWrapper(Toy()), **settings)).load_state_dict(first.state_dict())
    for omega in (2.0, 50.0):
        assert_mellowmax(recipe, lambda: recipe.update(3, 8), omega)
        assert recipe.learner.n_graphs == bool(compile)
        recipe.settings.omega = 50.0
    with pytest.raises(ValueError, match="omega must be positive"):
        recipe.settings.omega = 0


def test_the_variant_keeps_to_a_mask():
    recipe, mask = Mellowmax(GymWrapper(Toy())), torch.tensor([True, False, True])
    assert recipe.next_value(torch.tensor([3.0, 9.0, 3.0]), None, mask).item() == pytest.approx(3)


def test_a_recipe_that_would_not_call_it_says_so():
    class Unheard(recipes.OptionDQN):
        next_value = Mellowmax.next_value

    with pytest.raises(TypeError, match="calls no next_value"):
        Unheard(GymWrapper(Toy()))


def test_the_command_line_finds_it_by_an_entry_point(tmp_path, monkeypatch, capsys):
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    points = {"mellowmax": "MellowmaxDQN", "lost": "Missing", "unfit": "Mellowmax", "tqc": "MellowmaxDQN"}
    lines = [f"{name} = examples.mellowmax:{kind}" for name, kind in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[rl_plugins.algorithms]", *lines]))
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    task = ["--env", "CartPole-v1", "-f", str(tmp_path / "logs")]
    train = ["train", *task, "-n", "8", "--eval-freq", "-1", "--verbose", "0", "--algo"]
    main(
        [*train, "mellowmax", "-params", "omega:'7'", "learning_starts:2", "train_freq:4", "gradient_steps:1"]
    )
    (path,) = tmp_path.glob("logs/mellowmax/*/CartPole-v1.zip")
    model = MellowmaxDQN.load(path)
    assert (model.omega, model._n_updates, model.batch_size) == (7, 2, 64)  # the last is RL Zoo's, for DQN
    main(["enjoy", "--algo", "mellowmax", *task, "-n", "3", "--no-render"])
    for words, message in (
        (["mellowmax", "-params", "omeag:1"], "Did you mean 'omega'"),
        (["mellowmax", "-params", "omega:'much'"], "omega must be a number"),
        (["lost"], "Cannot load the algorithm 'lost'"),
        (["unfit"], "must be a subclass"),
        (["tqc"], "taken twice"),
    ):
        with pytest.raises(SystemExit) as stop:
            main([*train, *words])
        assert message in f"{stop.value}{capsys.readouterr().err}"
