"""Whatever is done to a live model takes effect as it does in SB3, or raises: one table of edits."""

import copy
import threading
import warnings
from functools import cache

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from rl_plugins import sb3
from tests.sb3.runs import assert_same, counters, each, leaves, tiny
from tests.sb3.test_contract import FOUR, OFF_POLICY, SETTINGS, on_four

pytestmark = pytest.mark.usefixtures("trace_only")
STEPS = 24
AS_IN_SB3 = {
    sb3.DQN: {**OFF_POLICY, "tau": 0.9},
    sb3.SAC: {**OFF_POLICY, "target_update_interval": 1},
    sb3.PPO: SETTINGS[sb3.PPO],
    sb3.A2C: SETTINGS[sb3.A2C],
}


class Extractor(BaseFeaturesExtractor):
    """Gives every class a layer of the same kind to edit."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(3, 4)

    def forward(self, observation):
        return self.layer(observation / 10)


class Centred(nn.Module):
    """Assigns to its buffer, where BatchNorm writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


class Flatter(CategoricalDistribution):
    def proba_distribution(self, action_logits):
        return super().proba_distribution(action_logits / 50)


def extractors(model, targets=True):
    found = [(name, x) for name, x in model.policy.named_modules() if isinstance(x, Extractor)]
    return [x for name, x in found if targets or not ("target" in name or "prior" in name)]


def optimizer_of(model, parameter):
    holders = [model.policy, *model.policy.children()]
    found = [x.optimizer for x in holders if getattr(x, "optimizer", None) is not None]
    parts = [part for x in found for part in getattr(x, "optimizers", [x])]
    return next((x for x in parts for g in x.param_groups if any(p is parameter for p in g["params"])), None)


def replace_layers(model, make):
    for extractor in extractors(model):
        optimizer = optimizer_of(model, extractor.layer.weight)
        known = set(extractor.parameters())
        extractor.layer = make(extractor.layer).train(extractor.training)
        if optimizer is not None and (new := [x for x in extractor.parameters() if x not in known]):
            optimizer.add_param_group({"params": new})


def load_from_vector(model):
    model.policy.load_from_vector(0.5 * model.policy.parameters_to_vector())


def dtype_round_trip(model):
    model.policy.half().float()


def assigned_buffer(model):
    replace_layers(model, lambda layer: nn.Sequential(layer, Centred()))
    copy_every_buffer(model)


def copy_every_buffer(model):
    """As our classes do. SB3 copies to its targets only the buffers that it lists."""
    if hasattr(model, "batch_norm_stats") and type(model).__module__.startswith("stable"):
        online = model.critic if hasattr(model, "critic") else model.q_net
        target = model.critic_target if hasattr(model, "critic") else model.q_net_target
        model.batch_norm_stats, model.batch_norm_stats_target = Buffers(online), Buffers(target)


class Buffers:
    def __init__(self, module):
        self.module = module

    def __iter__(self):
        return self.module.buffers()


def swapped_layer(model):
    torch.manual_seed(1)
    new = nn.Linear(3, 4)
    replace_layers(model, lambda _: copy.deepcopy(new))


def scripted_layer(model):
    replace_layers(model, lambda layer: torch.jit.script(nn.Sequential(layer, nn.Tanh())))


def spectral_norm(model):
    replace_layers(model, nn.utils.parametrizations.spectral_norm)
    for extractor in extractors(model):  # power iterations would count passes, of which SB3 makes more
        extractor.layer.parametrizations.weight[0].n_power_iterations = 0
    copy_every_buffer(model)


def frozen_layer(model):
    for extractor in extractors(model, targets=False):
        extractor.layer.requires_grad_(False)


def gradient_hook(model):
    for extractor in extractors(model, targets=False):
        extractor.layer.weight.register_hook(torch.neg)


def forward_hook(model):
    for extractor in extractors(model):
        extractor.layer.register_forward_hook(lambda _module, _inputs, output: 2 * output)


def replaced_method(model):
    for extractor in extractors(model):
        extractor.forward = lambda observation, layer=extractor.layer: layer(observation / 5)


def replaced_target(model):
    names = [name for name, _ in model.policy.named_children() if "target" in name]
    for name in names:
        target = copy.deepcopy(getattr(model.policy, name))
        with torch.no_grad():
            for parameter in target.parameters():
                parameter.add_(0.3)
        setattr(model.policy, name, target)
        if name in vars(model):
            setattr(model, name, target)


def replaced_distribution(model):
    model.policy.action_dist = Flatter(3)


def new_gamma(model):
    model.gamma = 0.5
    if getattr(model, "rollout_buffer", None) is not None:
        model.rollout_buffer.gamma = 0.5


# A graph watches every class's modules in one way. Targets and γ are each family's own.
WATCHED = (load_from_vector, dtype_round_trip, assigned_buffer, swapped_layer, scripted_layer, spectral_norm)
WATCHED += (frozen_layer, gradient_hook, forward_hook, replaced_method)
EDITS = {
    **{edit: [(sb3.DQN, sb3.PPO, sb3.SAC, sb3.VariBAD)[i % 4]] for i, edit in enumerate(WATCHED)},
    new_gamma: [*FOUR, sb3.PPO],
    replaced_target: [sb3.DQN, sb3.OptionCritic, sb3.SAC, sb3.XQC, sb3.PEARL],
    replaced_distribution: [sb3.PPO, sb3.A2C],
}
TABLE = [
    pytest.param(kind, edit, id=f"{kind.__name__}-{edit.__name__}") for edit in EDITS for kind in EDITS[edit]
]


def build(algorithm, library=sb3, plain=False, **kwargs):
    layers = {"net_arch": [4], "features_extractor_class": Extractor}
    if algorithm is sb3.OptionDQN:  # its four ReLUs would all die
        layers["activation_fn"] = nn.Tanh
    if algorithm is sb3.XQC:  # batch norm undoes the extractor's bias, whose gradient is rounding error
        layers["optimizer_kwargs"] = {"eps": 1e-3}
    if not plain:
        soft = (
            {"tau": 0.9} if issubclass(algorithm, sb3.DQN) else {}
        )  # a copy would undo an edit of the target
        return tiny(algorithm, policy_kwargs=layers, learning_rate=1e-2, **{**soft, **kwargs})
    settings = {"seed": 0, "device": "cpu", "learning_rate": 1e-2, "policy_kwargs": layers, **kwargs}
    kind = getattr(library, algorithm.__name__)
    return kind("MlpPolicy", counters(algorithm, 1), **AS_IN_SB3[algorithm], **settings)


def edited_run(model, edit):
    """The edit comes once graphs exist."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Running .* eagerly")
        model.learn(STEPS + 8)
        assert not getattr(model, "compile", False) or model.learner.n_graphs
        if edit is not None:
            edit(model)
        model.learn(STEPS, reset_num_timesteps=False)
    return leaves(model.policy.state_dict())


@cache
def eager_run(algorithm, edit):
    return edited_run(build(algorithm), edit)


def sizes(state):
    return sum(
        np.abs(value).sum()
        for path, value in state.items()
        if not path.endswith(("lowest", "highest", "limit"))
    )


@pytest.mark.parametrize(("algorithm", "edit"), TABLE)
def test_an_edit_takes_effect_and_the_same_in_every_mode(algorithm, edit):
    expected = eager_run(algorithm, edit)
    assert sizes(expected) != sizes(eager_run(algorithm, None))
    if edit in WATCHED:
        assert_same(edited_run(build(algorithm, compile="trace"), edit), expected)
    assert_same(edited_run(build(algorithm, compile=True), edit), expected, 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "edit"),
    [(kind, edit) for edit in EDITS for kind in AS_IN_SB3 if edit in WATCHED or kind in EDITS[edit]],
)
def test_an_edit_has_the_effect_that_it_has_in_sb3(algorithm, edit):
    expected = edited_run(build(algorithm, stable_baselines3, plain=True), edit)
    found = edited_run(build(algorithm, plain=True), edit)
    if algorithm is sb3.SAC:
        # SB3 steps the critics first, and lets next observations into the actor's statistics.
        for path in [path for path in expected if path.startswith("/actor") and path.endswith("mean")]:
            assert found.pop(path).all() and expected.pop(path).all()
    assert_same(found, expected, 5e-3 if algorithm is sb3.SAC else 1e-4)


@on_four
@pytest.mark.parametrize("edit", [load_from_vector, dtype_round_trip])
def test_targets_go_on_moving_after_new_memory_and_are_saved_so(algorithm, edit, tmp_path):
    model = build(algorithm).learn(STEPS)
    edit(model)
    before = leaves(copy.deepcopy(model.policy.state_dict()))
    model.learn(2 * STEPS, reset_num_timesteps=False).save(tmp_path / "model")
    after = leaves(algorithm.load(tmp_path / "model").policy.state_dict())
    assert_same(after, leaves(model.policy.state_dict()))
    followers = [path for path in after if "target" in path and path.endswith("layer.weight")]
    assert not [path for path in followers if "prior" not in path and (after[path] == before[path]).all()]


@on_four
@pytest.mark.parametrize("mode", [False, "trace", True])
def test_gradients_stay_in_grad(algorithm, mode):
    model = build(algorithm, compile=mode).learn(2 * STEPS)
    expected = build(algorithm).learn(2 * STEPS)
    assert any(extractor.layer.weight.grad.any() for extractor in extractors(model, False))
    for ours, theirs in zip(extractors(model, False), extractors(expected, False), strict=True):
        torch.testing.assert_close(ours.layer.weight.grad, theirs.layer.weight.grad, atol=1e-4, rtol=1e-3)


NEW_SETTINGS = [
    (sb3.OptionCritic, {"tau": 0.1, "target_update_interval": 1, "state_value": "epsilon_greedy"}),
    (sb3.ProximalOptionCritic, {"termination_margin": 0.5, "deliberation_cost": 0.5, "clip_range": 1e-3}),
    (sb3.OptionCritic, {"option_duration": 5}),
    (sb3.OptionDQN, {"option_probability": 0.1, "discovered_termination": 0.9, "orthonormality": 5.0}),
    (sb3.OptionDQN, {"action_noise_probability": 0.0, "discovery_gamma": 0.1}),
    (sb3.DQN, {"double": False, "loss_function": "l1", "prioritized_alpha": 0.1, "n_steps": 3, "tau": 0.5}),
    (sb3.BootstrappedDQN, {"mask_probability": 0.1, "max_grad_norm": 1e-3, "act": "vote", "balanced": True}),
    (sb3.GPBoundedDQN, {"beta": 0.1}),
    (sb3.SAC, {"reward_scale": 3.0, "mean_penalty": 1.0, "target_entropy": 50.0, "batch_size": 3}),
    (sb3.PEARL, {"kl_coef": 5.0, "context_size": 2, "reward_scale": 0.3}),
    (sb3.VariBAD, {"trial_episodes": 2, "hindsight": 0.7, "warmup_repeat": 0.2, "reward_scale": 0.3}),
    (sb3.PPO, {"ent_coef": 0.5, "vf_coef": 0.1, "gae_lambda": 0.1, "n_epochs": 1}),
    (sb3.A2C, {"normalize_advantage": True, "max_grad_value": 1e-3}),
]


@pytest.mark.parametrize(
    ("algorithm", "name", "value"), [(kind, *item) for kind, new in NEW_SETTINGS for item in new.items()]
)
def test_a_setting_works_as_an_attribute_as_in_the_constructor(algorithm, name, value):
    def assign(model):
        setattr(model, name, value)

    expected = edited_run(build(algorithm, **{name: value}), None)
    assert sizes(expected) != sizes(eager_run(algorithm, None))
    assign(model := build(algorithm))
    assert_same(edited_run(model, None), expected)


@pytest.mark.parametrize(("algorithm", "settings"), NEW_SETTINGS)
def test_new_settings_reach_a_graph(algorithm, settings):
    def assign(model):
        for name, value in settings.items():
            setattr(model, name, value)

    late = edited_run(build(algorithm), assign)
    assert_same(edited_run(build(algorithm, compile=True), assign), late, 1e-4)


Q_NETWORK = "action_mask_key dueling noisy candidate_key constraints"
TASKS = "action_mask_key base encoder latent_dim buffer_size"
# What the networks and buffers are built around. Another value would be ignored in silence.
FIXED = {
    sb3.SAC: "constraints",
    sb3.XQC: "size constraints",
    sb3.PPO: "action_mask_key constraints",
    sb3.A2C: "action_mask_key rms_prop_eps use_rms_prop",
    sb3.DQN: Q_NETWORK,
    sb3.BootstrappedDQN: f"{Q_NETWORK} n_members index_dim optimism",
    sb3.GPBoundedDQN: f"{Q_NETWORK} n_members gp_inputs gp_features gp_kwargs cost_key safety_kwargs",
    sb3.OptionDQN: f"{Q_NETWORK} options n_discovered discover",
    sb3.OptionCritic: "action_mask_key n_options options",
    sb3.ProximalOptionCritic: "action_mask_key n_options options constraints",
    sb3.PEARL: f"{TASKS} context_buffer_size context_next_observation",
    sb3.VariBAD: f"{TASKS} predicts",
}


@on_four
def test_a_setting_that_cannot_change_raises(algorithm):
    model, names = build(algorithm), FIXED[algorithm].split()
    assert {name for name, rule in algorithm.recipe_class.Settings.rules().items() if rule.fixed} == set(
        names
    )
    for name in names:
        before = getattr(model, name)
        with pytest.raises(AttributeError, match=f"{name} cannot change"):
            setattr(model, name, [sb3.Limit("fuel")] if name == "constraints" else 77)
        assert getattr(model, name) is before
    with pytest.raises(ValueError, match="gamma must be in"):
        model.gamma = 2


@each(AS_IN_SB3)
def test_a_subclass_finds_sb3s_attributes(algorithm):
    theirs = build(algorithm, stable_baselines3, plain=True).learn(STEPS)
    ours = build(algorithm, plain=True).learn(STEPS)
    assert [name for name in vars(theirs) if not hasattr(ours, name)] == []
    assert [name for name in dir(theirs.policy) if not hasattr(ours.policy, name)] == []


@each(AS_IN_SB3)
def test_a_subclass_can_train_with_sb3s_own_method(algorithm):
    stock = getattr(stable_baselines3, algorithm.__name__)
    mixed = type(algorithm.__name__, (algorithm,), {"train": stock.train})
    library = type("Library", (), {algorithm.__name__: mixed})
    expected = edited_run(build(algorithm, stable_baselines3, plain=True), None)
    assert_same(edited_run(build(algorithm, library, plain=True), None), expected, 1e-4)


@pytest.mark.parametrize("mode", [False, "trace", True])
def test_models_train_side_by_side_in_threads(mode):
    models, errors = [tiny(algorithm, compile=mode) for algorithm in FOUR], []

    def learn(model):
        try:
            model.learn(2 * STEPS)
        except Exception as error:  # noqa: BLE001
            errors.append(error)

    threads = [threading.Thread(target=learn, args=[model]) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
    assert all(model.learner.n_updates > 2 and bool(model.learner.n_graphs) == bool(mode) for model in models)


@on_four
def test_eager_training_traces_and_patches_nothing(algorithm, monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.graph.cache.GraphCache._call", None)
    monkeypatch.setattr("rl_plugins.learner.graph.graph.Graph.__init__", None)
    assert tiny(algorithm).learn(2 * STEPS).learner.n_updates > 2
