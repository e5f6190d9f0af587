"""Settings files: the packaged ones, and those that people type."""

import gymnasium as gym
import pytest
from rl_zoo3 import get_saved_hyperparams

from benchmarks import ml1, pearl, varibad
from rl_plugins import sb3
from rl_plugins.zoo import files, main
from rl_plugins.zoo.algorithms import ALGORITHMS
from rl_plugins.zoo.checks import checked
from rl_plugins.zoo.errors import UsageError

CLEAN = """\
CartPole-v1:
  n_timesteps: 100000
  learning_rate: 0.001
  buffer_size: 5000
  double: true
  max_grad_value: null
  policy_kwargs:
    optimizer_kwargs: {eps: 0.00001}
"""
EXPECTED = {
    "n_timesteps": 100_000,
    "learning_rate": 0.001,
    "buffer_size": 5000,
    "double": True,
    "max_grad_value": None,
    "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5}},
}


def settings_in(tmp_path, content):
    (path := tmp_path / "settings.yml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return checked(files.find_entry("dqn", "CartPole-v1", False, str(path))[0], sb3.DQN)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("0.001", "1e-3").replace("0.00001", "1E-5").replace("5000", "5e3"),
        CLEAN.replace("100000", "!!float 1e5").replace("0.001", "'0.001'").replace("true", "'True'"),
        CLEAN.replace("null", "None").replace("true", "yes").replace("100000", "100_000"),
        CLEAN.replace("CartPole-v1", "default"),
        CLEAN.replace("\n", "\r\n"),
        ("# γ\n" + CLEAN).encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_spellings_give_the_clean_result(tmp_path, content):
    assert repr(settings_in(tmp_path, content)) == repr(EXPECTED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rte", "no setting 'learning_rte'. Did you mean 'learning_rate'"),
        ("0.001", "0,001", "learning_rate must be a number or a schedule .* got '0,001'"),
        ("0.001", "", "learning_rate must be a number"),
        ("5000", "5,000", "buffer_size must be a whole number"),
        ("5000", "50.5", "buffer_size must be a whole number"),
        ("true", "ture", "double must be true or false"),
        ("double: true", "buffer_size: 1", "'buffer_size' is given twice\n.*line 5"),
        ("double: true", "seed: 1", "use the flag --seed"),
        ("double: true", "policy: mlppolicy", "policy must be one of .*'MlpPolicy'"),
        ("double: true", "policy:", "policy must be text"),
        ("  double", "\tdouble", "line 5"),
        ("CartPole-v1", "Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", "Acrobot-v1", "no entry for 'CartPole-v1'"),
        ("\n  ", "\n", "indent the settings"),
        (CLEAN, "", "must map each environment"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=message):
        settings_in(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_packaged_entry_and_every_one_of_the_zoos_passes_the_checks(algo):
    ours, theirs = files.read(files.PACKAGED / f"{algo}.yml"), files.ZOO / f"{algo}.yml"
    needs_minigrid = {"MiniGrid-Empty-5x5-v0"}  # registered only where that package is installed
    assert set(ours) - set(gym.registry) - needs_minigrid == {"default"}
    for entry in [*ours.values(), *(files.read(theirs).values() if theirs.exists() else [])]:
        assert checked(entry, ALGORITHMS[algo])["n_timesteps"] > 0


def test_the_zoos_entry_comes_before_the_fallback():
    assert files.find_entry("dqn", "CartPole-v1", False, None)[0]["learning_rate"] == 2.3e-3
    assert files.find_entry("dqn", "Taxi-v4", False, None)[0]["double"]


@pytest.mark.parametrize(
    ("algo", "families", "names"),
    [
        ("pearl", pearl.FAMILIES, ["cheetah-direction"]),
        ("varibad", varibad.FAMILIES, []),
    ],
)
def test_the_entries_for_task_families_are_the_benchmarks(algo, families, names):
    entries = files.read(files.PACKAGED / f"{algo}.yml")
    for name in ("point", "sparse", "discrete", "dynamics", "cheetah-velocity", *names):
        family = families.get(f"{name}-tuned", families[name])
        entry = dict(entries.get(f"rl_plugins/{family.env}-v0", entries["default"]))
        assert (entry.pop("train_tasks"), entry.pop("test_tasks")) == family.n_tasks
        assert bool(entry.pop("normalize", False)) == family.normalize
        assert entry == {"n_timesteps": family.steps, "n_envs": family.n_envs, **family.settings}
    expected = {"n_timesteps": ml1.STEPS, "n_envs": ml1.N_ENVS}
    expected |= ml1.AGENTS[algo][1]
    assert entries["rl_plugins/ML1-v0"].items() >= expected.items()


def test_a_typed_file_reaches_the_model_and_the_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["rl_plugins/DeepSea-v0:", "n_timesteps: 1e1", "learning_rate: 5e-4", "ent_coef: lin_1e-2"]
    text = "\r\n  ".join([*lines, "n_steps: 10", "env_kwargs: {size: 3}"])
    (tmp_path / "mine.yml").write_bytes(text.encode("utf-8-sig"))
    line = "train --algo option_critic --env rl_plugins/DeepSea-v0 -conf mine.yml --eval-freq 5"
    main(line.split())
    run = tmp_path / "logs/option_critic/rl_plugins-DeepSea-v0_1"
    model = sb3.OptionCritic.load(run / "best_model.zip")
    assert (model.lr_schedule(1), model.ent_coef(0.5), model.observation_space.n) == (5e-4, 5e-3, 10)
    assert get_saved_hyperparams(str(run / "rl_plugins-DeepSea-v0"))[0]["env_kwargs"] == {"size": 3}


def test_a_class_named_in_a_mapping_gets_the_form_that_works(tmp_path):
    with pytest.raises(UsageError, match="write Python"):
        settings_in(tmp_path, "default: {policy_kwargs: {activation_fn: nn.Tanh}}")
    assert settings_in(tmp_path, "default:\n  policy_kwargs: dict(activation_fn=nn.Tanh)")["policy_kwargs"]
