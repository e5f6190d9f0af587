"""The host libraries' private names that this package relies on, and where it may use them."""

import ast
import dis
import importlib
import inspect
from argparse import Namespace
from functools import cache
from pathlib import Path

import gymnasium as gym
import stable_baselines3
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import EventCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torchrl.data import PrioritizedSampler
from torchrl.envs import GymWrapper, Transform
from torchrl.objectives import DQNLoss, SACLoss

import rl_plugins
from rl_plugins._util.internals import gymnasium_env
from rl_plugins.learner.graph import internals
from tests.meta_support import sac_networks
from tests.support import Toy

SOURCES = sorted(Path(rl_plugins.__file__).parent.rglob("*.py"))
HOSTS = ("torch", "tensordict", "stable_baselines3", "rl_zoo3", "gymnasium", "gpytorch")

# Hooks and state that the hosts leave to subclasses. They are reached only through self or super().
SUBCLASS_NAMES = {
    "algorithm": "_convert_train_freq _create_aliases _current_progress_remaining _episode_num "
    "_excluded_save_params _get_torch_save_params _init_callback _last_episode_starts _last_obs _n_calls "
    "_n_updates _on_step _sample_action _setup_learn _setup_lr_schedule _setup_model _store_transition "
    "_total_timesteps _update_info_buffer _update_learning_rate _vec_normalize_env "
    "_update_current_progress_remaining _wrap_env _last_original_obs _stats_window_size _custom_logger "
    "_logger",
    "on_policy": "_maybe_recommend_cpu",
    "callback": "_init_callback _on_event _on_step _on_training_start _on_rollout_start",
    "zoo_manager": "_hyperparams _maybe_normalize _preprocess_action_noise _preprocess_hyperparams",
    "policy": "_build _dummy_schedule _get_constructor_parameters _predict",
    "actor_critic_policy": "_build_mlp_extractor _get_action_dist_from_latent",
    "buffer": "_normalize_obs _normalize_reward",
    "module": "_load_from_state_dict",
    "loss": "_AcceptedKeys _forward_value_estimator_keys _schedulable_buffers",
    "sac_loss": "_alpha _has_update_associated _make_vmap",
    "sampler": "_empty _rng",
    "transform": "_call _inv_call _reset _step",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@cache
def all_nodes():
    trees = [ast.parse(path.read_text()) for path in SOURCES if path.name != "internals.py"]
    return [node for tree in trees for node in ast.walk(tree)]


def nodes(kind):
    return (node for node in all_nodes() if isinstance(node, kind))


def test_the_subclass_names_exist():
    model = stable_baselines3.DQN("MlpPolicy", Toy(), buffer_size=1)
    hosts = {
        "algorithm": model.learn(0),
        "on_policy": stable_baselines3.A2C,
        "policy": model.policy,
        "actor_critic_policy": ActorCriticPolicy,
        "buffer": model.replay_buffer,
        "module": nn.Module,
        "loss": DQNLoss,
        "sac_loss": SACLoss(*sac_networks(stacked=False)),
        "callback": EventCallback,
        "zoo_manager": ExperimentManager(Namespace(), "a2c", "CartPole-v1", "logs"),
        "sampler": PrioritizedSampler,
        "transform": Transform,
    }
    assert not [
        name
        for host, names in SUBCLASS_NAMES.items()
        for name in names.split()
        if not hasattr(hosts[host], name)
    ]


def test_no_other_private_name_of_a_host_is_used():
    listed = {name for names in SUBCLASS_NAMES.values() for name in names.split()}
    own = {node.name for node in nodes(ast.FunctionDef)}
    own |= {node.attr for node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)}
    for statement in (statement for node in nodes(ast.ClassDef) for statement in node.body):
        if isinstance(statement, ast.AnnAssign):
            own.add(statement.target.id)
    assert {node.attr for node in nodes(ast.Attribute) if is_private(node.attr)} <= own | listed | {
        "_exit",
        "_replace",
        "_asdict",
        "_fields",
        "_make",
    }  # os's, and a named tuple's
    for node in nodes(ast.ImportFrom):
        if not node.module.startswith("rl_plugins"):
            assert not any(map(is_private, [*node.module.split("."), *(alias.name for alias in node.names)]))


@cache
def private_names_of(kind):
    """The private methods that a host's class defines, and the private attributes that it assigns."""
    members = (getattr(x, "fset", None) or x for x in vars(kind).values())
    codes = [
        x.__code__ for x in map(inspect.unwrap, filter(inspect.isfunction, members)) if inspect.isfunction(x)
    ]
    stored = [x for code in codes for x in dis.get_instructions(code) if x.opname == "STORE_ATTR"]
    return set(filter(is_private, [*vars(kind), *(x.argval for x in stored)]))


def hosts_names(classes):
    bases = {base for kind in classes for base in kind.__mro__ if base.__module__.startswith(HOSTS)}
    return set().union(*map(private_names_of, bases))


def test_no_name_that_we_assign_or_read_is_an_unlisted_one_of_a_host():
    """``self`` may have its bases' names. Any other object may be of any class that the file imports."""
    listed = {name for names in SUBCLASS_NAMES.values() for name in names.split()}
    root, found = Path(rl_plugins.__file__).parents[1], set()
    for path in (path for path in SOURCES if path.name != "internals.py"):
        module = importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        classes = dict(inspect.getmembers(module, inspect.isclass))
        imported = hosts_names(classes.values())
        for statement in ast.parse(path.read_text()).body:
            inherited = (
                hosts_names([classes[statement.name]]) if isinstance(statement, ast.ClassDef) else imported
            )
            for node in (x for x in ast.walk(statement) if isinstance(x, ast.Attribute)):
                theirs = inherited if getattr(node.value, "id", None) == "self" else imported
                if node.attr in theirs - listed:
                    found.add((path.name, node.attr))
    assert not found, str(sorted(found))


def test_no_private_method_overrides_a_hosts_by_accident():
    listed = {name for names in SUBCLASS_NAMES.values() for name in names.split()}
    root = Path(rl_plugins.__file__).parents[1]
    for path in SOURCES:
        module = importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        for _, ours in inspect.getmembers(module, inspect.isclass):
            if ours.__module__.startswith("rl_plugins"):
                hosts = [
                    x for x in ours.__mro__ if x.__module__.startswith(("torch", "tensordict", "stable"))
                ]
                methods = {
                    name for name, x in vars(ours).items() if is_private(name) and inspect.isfunction(x)
                }
                assert {name for name in methods for host in hosts if name in vars(host)} <= listed, ours


def test_gymnasium_env():
    inner = gym.make("CartPole-v1")
    assert gymnasium_env(GymWrapper(inner)) is inner


def test_own_tensors():
    layer = nn.BatchNorm1d(2)
    assert list(map(id, internals.own_tensors([layer]))) == list(
        map(id, layer.state_dict(keep_vars=True).values())
    )
