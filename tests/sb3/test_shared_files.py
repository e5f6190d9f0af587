"""Exports and options hold the policy alone, and open elsewhere."""

import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
import torch

import rl_plugins
from rl_plugins import sb3
from tests.sb3 import saved_cases as cases
from tests.sb3.runs import counters, every_algorithm, tiny
from tests.sb3.test_contract import META
from tests.sb3.test_saved_cases import SAVED, opened

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FOLDERS = [os.fsencode(Path(file).parent) for file in (rl_plugins.__file__, torch.__file__, __file__)]
CHECK = """
import sys
from pathlib import Path

import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

for path in sorted(Path(sys.argv[1]).glob("*.*.*")):
    inputs, expected = torch.load(path.with_suffix(""))
    if path.suffix == ".pt2":
        found = tree_leaves(torch.export.load(path).module()(*inputs))
    else:
        session = onnxruntime.InferenceSession(path)
        arrays = {x.name: part.numpy() for x, part in zip(session.get_inputs(), tree_leaves(inputs))}
        found = list(map(torch.from_numpy, session.run(None, arrays)))
    torch.testing.assert_close(found, tree_leaves(expected), atol=1e-4, rtol=1e-4, msg=path.name)
    print(path.name)
assert "rl_plugins" not in sys.modules
"""
# Other tests play each family under onnxruntime, which shares no state with this process.
ALSO_ONNX = {"gp_shield"}


def content(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def exports():
    """A name, a module and its inputs."""
    repeated = {
        "a2c",
        "ppo_masks",
        "dqn_normalized",
        "gp",
        "gp_safe",
        "sac",
        "ensemble_shared",
        "option_critic_images",
    }
    with_functions = {"option_critic", "option_dqn_normalized"}
    models = {
        case: opened(SAVED / "format_2" / case / "model.zip")
        for case in sorted(cases.CASES.keys() - repeated - with_functions)
    }
    options = [cases.given_options()[1], sb3.option_from(models["ensemble_scales"])]
    models["options"] = tiny(sb3.OptionDQN, cases.environment("option_dqn_normalized"), options=options)
    for name, model in models.items():
        module, seen = model.export(), torch.from_numpy(cases.observations_for(name))
        state, masks = module.initial_state(len(seen)), [torch.from_numpy(cases.MASKS)] * module.takes_masks
        inputs = (seen, state, torch.ones(len(seen), dtype=torch.bool), *masks)
        yield name, module, inputs
        if isinstance(model, META):
            step = (state, seen, module(*inputs)[0], seen[:, 1].clone(), seen.flip(0))
            yield f"{name}_observer", module.observer(), step


def test_every_kind_of_export_opens_in_a_process_without_this_package(tmp_path):
    written = []
    for name, module, inputs in exports():
        torch.save((inputs, module(*inputs)), tmp_path / f"{name}.case")
        for suffix, write in [("pt2", module.save), *[("onnx", module.to_onnx)] * (name in ALSO_ONNX)]:
            write(path := tmp_path / f"{name}.case.{suffix}", cases.observations_for(name)[0])
            assert not [x for x in [*FOLDERS, b"_target"] if x in content(path)], path.name
            written.append(path.name)
    result = subprocess.run([sys.executable, "-c", CHECK, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == sorted(written)


def assert_holds_no_training_state(module, folder):
    saved = pickle.dumps(module)
    assert not [x for x in (b"exp_avg", b"square_avg", os.fsencode(folder), *FOLDERS) if x in saved]
    assert not [name for name in module.state_dict() if "target" in name or ".gp." in name]


@every_algorithm
def test_an_export_holds_no_optimizer_no_target_and_no_folder(algorithm, tmp_path):
    model = tiny(algorithm, learning_rate=lambda _: 1e-3).learn(24)
    model.tensorboard_log = str(tmp_path)
    assert_holds_no_training_state(model.export(), tmp_path)
    assert model.learn(0) is model and model.learner.optimizer.state


@pytest.mark.parametrize("kind", [stable_baselines3.TD3, stable_baselines3.SAC, sb3.SAC])
def test_an_option_of_an_actor_holds_its_weights_alone(kind, tmp_path):
    settings = {"learning_starts": 4, "batch_size": 4, "buffer_size": 99, "policy_kwargs": {"net_arch": [4]}}
    model = kind("MlpPolicy", counters(sb3.SAC), **settings).learn(12)
    policy, seen = sb3.option_from(model).policy, np.ones((2, 3), np.float32)
    assert_holds_no_training_state(policy, tmp_path)
    assert len(list(policy.parameters())) == len(list(model.actor.parameters()))
    np.testing.assert_allclose(
        policy(torch.from_numpy(seen)), model.predict(seen, deterministic=True)[0], 1e-5
    )


def test_a_policy_that_acts_through_its_target_keeps_it():
    class ThroughTarget(sb3.DQN.policy_aliases["MlpPolicy"]):
        def _predict(self, observation, deterministic=True):
            return self.q_net_target(observation).argmin(-1)

    model, seen = tiny(sb3.DQN, policy=ThroughTarget, noisy=False), torch.randn(20, 3)
    assert (
        sb3.option_from(model).policy(seen).tolist()
        == model.predict(seen.numpy(), None, None, True)[0].tolist()
    )
    with pytest.raises(TypeError, match="cannot be given an action mask"):
        model.predict(seen.numpy(), action_masks=[1, 1, 0])
    with pytest.raises(TypeError, match="never acts through"):
        type("Own", (sb3.BootstrappedDQN.policy_aliases["MlpPolicy"],), {"_predict": lambda *_: 0})


def test_the_code_in_a_saved_option_names_no_folder(tmp_path):
    class Doubling(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    sb3.Option(Doubling(), lambda x: any(part > np.pi for part in x)).save(path := tmp_path / "option")
    assert not [folder for folder in FOLDERS if folder in path.read_bytes()]
    option = sb3.Option.load(path)
    assert (option.policy(torch.ones(1)), option.termination([3, 4]), option.termination([3])) == (
        2,
        True,
        False,
    )
