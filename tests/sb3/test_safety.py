"""Costs, the one-step rule and the shield in SB3."""

import io
from functools import partial
from pathlib import Path

import cloudpickle
import gpytorch
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from rl_plugins._migrations.models import upgrade_settings
from rl_plugins.recipes.offline.storing import rows_of
from tests.sb3 import saved_cases
from tests.sb3.runs import assert_same, counters, stored, tiny, weights
from tests.sb3.test_export import as_onnx, as_program, assert_plays_like_predict
from tests.sb3.test_masks import Strict
from tests.sb3.test_resume import assert_resumes_exactly, reloaded
from tests.support import logged, snapshot

START, SLOPE, FLAT = STATES = np.eye(3, dtype=np.float32)
both_rules = pytest.mark.parametrize("act", ["safe", "shield"])


@pytest.fixture(autouse=True)
def few_extra_updates(monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.safety._UPDATES_PER_VIOLATION", 2)
    monkeypatch.setattr("rl_plugins.modules.safety.critic._FEWEST_UPDATES", 2)


class Slope(gym.Env):
    """Pays the action's number. At the start, 2 violates, and 1 leads to where every action does."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3)

    def __init__(self, costs=(0.0, 1.0)):
        self.costs, self.violations = costs, 0

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return START, {}

    def step(self, action):
        violates = self.state == 1 or (self.state == 0 and action == 2)
        ended, self.state = bool(violates or self.state == 2), 1 if action == 1 else 2
        self.violations += int(violates)
        return STATES[self.state], float(action), ended, False, {"cost": self.costs[int(violates)]}


def slope_log(repeats):
    rows, env = [], Slope()
    for index in range(9 * repeats):
        state, action = divmod(index % 9, 3)
        env.state = state
        following, reward, ended, _, info = env.step(action)
        rows.append((STATES[state], action, reward, following, info["cost"], ended))
    names = ("observations", "actions", "rewards", "next_observations", "costs", "terminated")
    log = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return {"infos": {"cost": log.pop("costs")}, **log}


def guarded(act="shield", env=None, **kwargs):
    return tiny(sb3.GPBoundedDQN, env or Slope(), act=act, cost_key="cost", **kwargs)


def fitted(act, env, **kwargs):
    return guarded(act, env, gp_kwargs={"capacity": 16}, learning_rate=1e-2, **kwargs)


def test_the_shield_avoids_the_slope_that_the_one_step_rule_takes(tmp_path):
    env = Slope()
    model = fitted("shield", env).learn_offline(slope_log(25), 0).learn(60)
    assert env.violations == 0 and (model.predict(np.tile(START, (50, 1)))[0] == 0).all()
    assert (model.safety_values(START)[0] > 0).tolist() == [True, False, False]
    lower, upper = model.cost_bounds(START)
    assert (lower <= upper).all() and upper[0].tolist() == pytest.approx([0, 0, 1], abs=0.1)
    model.q_net.train(False)
    assert model.q_bounds(START)[1].argmax() != 0  # it is the shield that holds the agent back
    assert_plays_like_predict(model, partial(as_onnx, path=tmp_path), make_vec_env(Slope, 2))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for bad in (np.nan, np.inf):
        inputs = {"observation": np.float32([START, [1, bad, 0]]), "member": np.int64([0, 0])}
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {**inputs, "is_first": np.ones(2, bool)})
    assert reloaded(model, tmp_path).predict(START, deterministic=True)[0] == 0
    model.act = "safe"
    assert model.predict(START, deterministic=True)[0] == 1


@pytest.mark.parametrize(
    ("limits", "act"),
    [
        ({}, "mean"),
        ({"cost_key": "cost"}, "shield"),
        ({"cost_limit": 0.0}, "shield"),
        ({"safety_threshold": 0.0}, "safe"),
        ({"safety_threshold": 0.0, "cost_key": "cost"}, "safe"),
        ({"cost_key": "cost", "act": "mean"}, "mean"),
    ],
)
def test_a_limit_is_kept_unless_act_says_otherwise(limits, act):
    model = tiny(sb3.GPBoundedDQN, Slope(), **limits)
    assert model.act == model.policy.rule == act and not model.probe


def test_a_new_limit_retrains_the_head_on_the_steps_in_its_file(tmp_path, monkeypatch):
    model = fitted("shield", Slope(), cost_limit=2.0).learn_offline(slope_log(6), 0)
    model.save(tmp_path / "model")
    monkeypatch.setattr("rl_plugins.modules.safety.critic._FEWEST_UPDATES", 150)
    loaded = sb3.GPBoundedDQN.load(tmp_path / "model", cost_limit=0.5)
    with torch.inference_mode():
        assert (loaded.predict(np.tile(START, (50, 1)))[0] == 0).all()
    assert (loaded.safety_values(START)[0] > 0).tolist() == [True, False, False]
    assert loaded._constraints.shielding.steps.n_kept == 24  # the steps that the new limit forbids
    model.cost_limit = 0.5
    exported = model.export()
    assert exported(torch.tensor(START[None]), exported.initial_state(), torch.ones(1).bool())[0] == 0
    assert model.safety_critic.trained_limit == 0.5


def test_an_older_file_holds_no_steps_and_needs_its_buffer_for_a_new_limit():
    folder = Path(__file__).parent / "saved" / "format_1_c5dacc7" / "gp_shield"
    model = sb3.GPBoundedDQN.load(folder / "model.zip", saved_cases.environment("gp_shield"), cost_limit=0.5)
    seen = model.observation_space.sample()
    assert model.recipe.logs()["safety/violations"] > 0
    for use in (partial(model.predict, seen), partial(model.safety_values, seen), model.export):
        with pytest.raises(ValueError, match="load_replay_buffer"):
            use()
    with pytest.raises(ValueError, match="load_replay_buffer"):
        model.learn(4)
    model.load_replay_buffer(folder / "buffer.pkl")
    model.predict(seen)
    assert model.safety_critic.trained_limit == 0.5


def test_a_new_model_learns_the_buffer_that_it_is_given(tmp_path):
    (first := guarded(env=make_vec_env(Slope, 2)).learn(16)).save_replay_buffer(tmp_path / "buffer")
    (second := guarded(env=make_vec_env(Slope, 2))).load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_equal(*(x._constraints.shielding.steps.columns for x in (first, second)))
    assert second.safety_critic.trained_limit == 0


class Slippery(Slope):
    """Action 1 leads to the slope only the first time."""

    def step(self, action):
        return super().step(0 if self.state == 0 and action == 1 and self.violations else action)


def test_the_shield_refuses_an_action_that_rarely_leads_to_a_disaster():
    log = slope_log(25)
    log["next_observations"][1::9] = FLAT
    rows = np.flatnonzero((log["infos"]["cost"] == 0) | (np.arange(225) < 9))  # each violation once
    log = {name: rows_of(part, rows) for name, part in log.items()}
    model = fitted("shield", Slippery(), learning_starts=1000).learn_offline(log, 0)
    model._sample_action = lambda *_: (np.array([1]),) * 2
    values = model.learn(60).safety_values(START)[0]
    assert values[1] < model.safety_critic.reserve < values[0]  # on average, both are above 0.9


def test_no_query_answers_for_a_reading_that_is_not_finite():
    model = guarded().learn_offline(slope_log(1), 0)
    for query in (model.predict, model.safety_values, model.cost_bounds, model.reward_bounds):
        with pytest.raises(ValueError, match="finite"):
            query(np.float32([np.nan, 0, 0]))


def test_a_saved_program_loads_and_still_refuses_nan():
    model, file = guarded(safety_kwargs={"hidden": []}).learn_offline(slope_log(1), 0), io.BytesIO()
    torch.export.save(model.export().program(START), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    rest = (torch.zeros(3).long(),), torch.ones(3).bool()
    assert program(torch.eye(3), *rest)[0].tolist() == model.predict(STATES, deterministic=True)[0].tolist()
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        program(torch.eye(3) * torch.nan, *rest)


@pytest.mark.parametrize(
    ("costs", "limit"), [((False, True), 0), ((np.float64(-3), np.array([0.5])), 0), ((100, 300), 200)]
)
def test_flags_and_signed_margins_both_teach_the_one_step_rule(costs, limit):
    model = fitted("safe", Slope(costs), cost_limit=limit).learn(150)
    assert (model.safety_values(STATES) > 0)[:2, 1:].tolist() == [[True, False], [False, False]]


def test_a_kernel_of_the_users_exports():
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())
    model = guarded("safe", gp_kwargs={"capacity": 16, "kernel": kernel}).learn_offline(slope_log(8), 0)
    assert_plays_like_predict(model, as_program, make_vec_env(Slope, 2))


@both_rules
def test_logs(act):
    env = Slope()
    figures = logged(guarded(act, env).learn(40))
    assert figures["safety/violations"] == env.violations > 0
    assert 0 < figures["safety/episodes_with_violation"] <= 1
    assert 0 < figures["safety/no_safe_action"] <= 1 and 0 <= figures["safety/safe_set_size"] < 3
    assert 0 <= figures["cost_gp/coverage"] <= 1 and figures["gp/widening"] >= 1
    assert ("safety/reserve" in figures) == (act == "shield")


def test_a_reset_ends_an_episodes_violation():
    def first_step(env, outcome):
        outcome[4]["cost"] = env.steps == 1

    model = guarded("mean", counters(sb3.DQN, 1, spoil=first_step)).learn(4).learn(8)
    assert logged(model)["safety/episodes_with_violation"] == 0


@both_rules
def test_the_next_updates_after_loading_are_bit_identical(act, tmp_path):
    assert_resumes_exactly(guarded(act).learn(44), tmp_path)


def test_compiled_and_copied_models_train_like_the_eager_one(trace_only):
    def trained(copy=lambda model: model, **kwargs):
        settings = {"safety_kwargs": {"hidden": []}, "policy_kwargs": {"net_arch": []}}
        return weights(copy(guarded(**settings, **kwargs).learn(12)).learn(12))

    eager = trained()
    assert_same(trained(compile=True), eager, 1e-4)
    assert_same(trained(lambda model: cloudpickle.loads(cloudpickle.dumps(model))), eager)


def test_training_moves_the_head_and_its_reserve():
    model = guarded()
    before = snapshot(model.safety_critic.head)
    after = snapshot(model.learn(16).safety_critic.head)
    assert all(not torch.equal(before[name], after[name]) for name in before)
    assert model.safety_critic.reserve > 0


class WithCost(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"cost": action == 0}


@both_rules
@pytest.mark.parametrize("as_key", [False, True])
def test_no_action_is_illegal_even_where_none_is_safe(act, as_key):
    env = make_vec_env(lambda: WithCost(Strict(as_key=as_key)), 2)
    keys = {"policy": "MultiInputPolicy", "action_mask_key": "legal"} if as_key else {}
    assert logged(guarded(act, env, n_steps=2, **keys).learn(60))["safety/no_safe_action"] > 0


def test_the_gps_see_no_clipped_observation():
    env = VecNormalize(counters(sb3.DQN, spoil=lambda _, outcome: outcome[4].update(cost=0)), clip_obs=0.1)
    model = guarded("safe", env).learn(40)
    for gp in (model.reward_model.gp, model.safety_critic.costs.gp):
        assert set(gp.inducing[: int(gp.n_inducing), 1].tolist()) == {0, 1, 2, 3, 4}
    with pytest.raises(ValueError, match="has clipped"):
        model.cost_bounds(np.float32([0.1, 0.1, 0.1]))


class Slate(gym.Env):
    """The chosen candidate's feature is the reward and the cost. The last is padding."""

    observation_space = spaces.Dict(items=spaces.Box(-1, 1, (4, 1)), mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)

    def observe(self):
        self.items = np.float32([*self.np_random.uniform(-1, 1, (3, 1)), [1e6]])
        return {"items": self.items, "mask": np.int8([1, 1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        value = float(self.items[action, 0])
        return self.observe(), value, True, False, {"cost": value}


@both_rules
def test_both_gps_learn_from_the_chosen_candidate(act):
    keys = {"policy": "MultiInputPolicy", "candidate_key": "items", "action_mask_key": "mask"}
    model = fitted(act, Slate(), **keys).learn(80)
    slate = {"items": np.float32([[-0.5], [0.4], [-0.2], [1e6]]), "mask": np.int8([1, 1, 1, 0])}
    for bounds in (model.reward_bounds(slate), model.cost_bounds(slate)):
        assert np.mean(bounds, 0)[0, :3] == pytest.approx([-0.5, 0.4, -0.2], abs=0.05)
    assert model.predict(slate, deterministic=True)[0] in (0, 2)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({}, "info has no 'cost'"),
        *(({"cost": x}, "one finite number") for x in (np.nan, np.inf, None, "1", [0, 1])),
    ],
)
def test_a_bad_cost_is_named_and_its_step_is_not_stored(info, message):
    env = counters(
        sb3.DQN, 1, spoil=lambda e, outcome: outcome[4].update(info if e.steps == 4 else {"cost": 0})
    )
    model = guarded(env=env)
    with pytest.raises(ValueError, match=message):
        model.learn(8)
    assert model.replay_buffer.size() == 3 == model.safety_critic.n_observed
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.size() == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"infos": {}}, "no .*'cost'"),
        ({"costs": [0] * 9}, "may have .*'infos'"),
        ({"infos": {"cost": [0, 0, np.nan, *[0] * 6]}}, "row 2: infos..cost"),
        ({"actions": [0, 3, *[0] * 7]}, "row 1"),
        ({"rewards": [0]}, "rewards.* shape"),
    ],
)
def test_a_bad_log_is_named_and_none_of_it_is_stored(change, message):
    model = guarded()
    before = stored(model)
    with pytest.raises(ValueError, match=message):
        model.learn_offline(slope_log(1) | change, 0)
    assert_same(stored(model), before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"act": "mean", "cost_limit": 0.0}, "needs cost_key"),
        ({"act": "shield", "probe": True}, "only used by"),
        ({"cost_key": "cost", "cost_limit": np.nan}, "cost_limit"),
        ({"act": "mean", "safety_kwargs": {"reserve": 0.1}}, "only used by"),
        ({"act": "safe"}, "or a cost_key"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny(sb3.GPBoundedDQN, **settings)


def test_a_model_without_a_head_cannot_turn_into_a_shield():
    model = guarded("safe")
    with pytest.raises(ValueError, match="safety head"):
        model.act = "shield"
        model.predict(START)


@pytest.mark.parametrize(("built", "later"), [("mean", "safe"), ("shield", "mean")])
def test_a_model_whose_rule_has_changed_loads_whole(built, later, tmp_path):
    model = guarded(built).learn(30)
    model.act = later
    model.save(tmp_path / "model")
    loaded = sb3.GPBoundedDQN.load(tmp_path / "model", Slope())
    assert loaded.act == later and loaded.reward_model.gp.n_observations == model.num_timesteps
    for each in (model, loaded):
        each.reward_model.gp.fit()
    np.testing.assert_allclose(loaded.reward_bounds(STATES), model.reward_bounds(STATES))


def test_an_older_file_keeps_its_rule_and_its_need_for_statistics():
    settings = {"act": "mean", "probe": True, "candidate_key": "items"}
    upgraded = settings | {"_extremes": {}, "_normalized_observations": True}
    with pytest.warns(UserWarning, match="whole list of candidates"):
        upgrade_settings("GPBoundedDQN", upgraded)
    assert upgraded == settings | {
        "_reads_candidates": False,
        "_normalizes_observations": True,
        "_recipe_state": {},
        "constraints": None,
    }


class Harmless(Slope):
    action_space = spaces.Discrete(12)

    def step(self, action):
        return START, 0.0, False, False, {"cost": 0.0}


@both_rules
def test_every_action_is_tried_where_none_costs_anything(act):
    model = guarded(act, Harmless(), exploration_final_eps=1.0).learn(64)
    assert len(np.unique(model.replay_buffer.actions)) == 12


@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize(
    "limit", [{"safety_threshold": -1.5}, {"cost_key": "cost", "cost_limit": 1.5}], ids=str
)
def test_a_probe_leaves_a_safe_set_that_cannot_grow(limit, probe):
    kernel = gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.01, 0.1))
    settings = {"gp_kwargs": {"kernel": kernel, "fit_interval": None}, "buffer_size": 200}
    settings |= {"probe": True} if probe else {}
    model = sb3.GPBoundedDQN("MlpPolicy", Harmless(), act="safe", seed=0, **settings, **limit)
    seen, signs = np.tile(START, (40, 1)), np.resize([-1.0, 1.0], 40)  # so that an untried action has σ = 1
    log = {"observations": seen, "actions": np.zeros(40, int), "rewards": signs, "next_observations": seen}
    model.learn_offline(log | {"infos": {"cost": signs}}, 0).learn(8)
    assert model.replay_buffer.actions.any() == probe
