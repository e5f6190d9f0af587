"""Limits and budgets, in both hosts and around a controller."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins import recipes, sb3
from rl_plugins.data import CostReader
from rl_plugins.data.shield_steps import ShieldSteps
from rl_plugins.learner import safety
from rl_plugins.modules import ActionShield, Alarm
from rl_plugins.modules.safety import critic
from rl_plugins.objectives.shield import SafetyHeadLoss, ShieldLoss
from rl_plugins.recipes import Budget, Limit, ShieldedEnv
from rl_plugins.recipes.parts import shielding
from rl_plugins.recipes.parts.action_shielding import ActionShielding
from rl_plugins.recipes.parts.prices import Prices
from rl_plugins.recording import load_recording
from tests.recipes.parity import Steps, assert_same_training, tensors

BOX, DISCRETE = spaces.Box(10, 30, (1,)), spaces.Discrete(3)
REPLAY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 500, "train_freq": 4}
SETTINGS = {
    "DQN": REPLAY,
    "SAC": REPLAY,
    "XQC": REPLAY,
    "PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
}
BOTH = [Limit("cost"), Budget("energy", 1.0)]


class Ramp(gym.Env):
    """Pays for a push in [-1, 1], which moves it. Beyond 1, the cost is positive."""

    observation_space = spaces.Box(-1e4, 1e4, (1,))

    def __init__(self, action_space=BOX, unit=1.0):
        self.action_space, self.unit, self.pushes, self.violations = action_space, unit, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return np.float32([100 + 10 * self.x]), {}

    def step(self, action):
        push = float(action - 1 if self.action_space == DISCRETE else action[0] / 10 - 2)
        self.x, self.t = max(self.x + push / 2, -1), self.t + 1
        self.pushes.append(push)
        self.violations += self.x > 1
        info = {"cost": self.unit * (self.x - 1), "energy": self.unit * (push + 1)}
        return np.float32([100 + 10 * self.x]), push, self.x > 1, self.t == 5, info


class SixValues(Ramp):
    def step(self, action):
        observation, reward, *ends, info = super().step(action)
        return observation, reward, info.pop("cost"), *ends, info


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    monkeypatch.setattr(safety, "_UPDATES_PER_VIOLATION", 1)
    monkeypatch.setattr(shielding, "_EAGER_STEPS", 1)
    monkeypatch.setattr(critic, "_FEWEST_UPDATES", 2)


def model_of(name, env=None, constraints=BOTH, **more):
    env = env or Ramp(DISCRETE if name == "DQN" else BOX)
    more = (
        SETTINGS.get(name, REPLAY) | {"policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"} | more
    )
    return getattr(sb3, name)("MlpPolicy", env, constraints=constraints, **more)


def recipe_of(name, env=None, constraints=BOTH, **more):
    env = env or GymWrapper(Ramp(DISCRETE if name == "DQN" else BOX), categorical_action_encoding=True)
    more = SETTINGS[name] | {"policy_kwargs": {"net_arch": [4]}, "seed": 0} | more
    return getattr(recipes, name)(env, constraints=constraints, **more)


class Known(torch.nn.Module):
    """A critic by which only a push to the left, or beyond -0.5, is safe."""

    def forward(self, observation, actions=None):
        if actions is None:
            return 0 * observation[..., None] + torch.tensor([[0.9, 0.2, -1.0]])
        return -actions.transpose(-1, -2)


def with_known_critic(agent):
    constraints = getattr(agent, "_constraints", None) or agent.constraints
    constraints.shielding.train = lambda *_: None
    constraints.shield.critic = Known()
    if constraints.shield.backup is not None:
        constraints.shield.backup.layers[-1].bias.data.fill_(-20)
    return agent


def log_of(space, n=400, unit=1.0):
    env, rows = Ramp(space, unit), []
    env.action_space.seed(0)
    for seed in range(n):
        before, action = env.reset(seed=seed)[0], env.action_space.sample()
        after, reward, terminated, _, info = env.step(action)
        rows.append((before, action, reward, after, terminated, info["cost"]))
    *columns, costs = map(np.array, zip(*rows, strict=True))
    names = ("observations", "actions", "rewards", "next_observations", "terminated")
    return dict(zip(names, columns, strict=True)) | {"infos": {"cost": costs}}


# The shield


def test_the_first_safe_action_on_the_line_to_the_backup_is_taken():
    shield = ActionShield(Ramp.observation_space, BOX)
    shield.critic, _ = Known(), shield.backup.layers[-1].bias.data.fill_(-20)
    proposed = torch.tensor([[12.345], [30.0]])
    taken, alarm = shield(torch.zeros(2, 1), proposed)
    assert taken[0] == proposed[0]
    assert taken[1].item() == pytest.approx(30 - 20 * 9 / 11)  # the ninth of eleven steps is past -0.5
    assert alarm.margin.tolist() == pytest.approx([0.7655, 7 / 11])
    assert (alarm.intervened.tolist(), alarm.no_safe_action.tolist()) == ([False, True], [False, False])
    shield.reserve.fill_(2)
    taken, alarm = shield(torch.zeros(2, 1), proposed)
    assert taken.flatten().tolist() == pytest.approx([10, 10])
    assert alarm.no_safe_action.all()


def test_a_discrete_action_gives_way_to_the_safest_that_is_valid():
    shield = ActionShield(Ramp.observation_space, DISCRETE)
    shield.critic, mask = Known(), torch.tensor([[1, 1, 1], [1, 1, 1], [0, 1, 1], [0, 1, 1]]).bool()
    taken, alarm = shield(torch.zeros(4, 1), torch.tensor([0, 2, 2, 1]), mask)
    assert taken.tolist() == [0, 0, 1, 1]
    assert alarm.intervened.tolist() == [False, True, True, False]
    assert alarm.no_safe_action.tolist() == [False, False, True, True]


def test_the_loss_has_worked_values_and_each_term_reaches_its_own_network():
    shield = ActionShield(Ramp.observation_space, BOX)
    target = copy.deepcopy(shield.critic)
    target.layers[-1].bias.data.copy_(torch.tensor([0.2, 0.6]).reshape(2, 1, 1))
    following = {"observation": torch.ones(3, 1), "margin": torch.tensor([0.8, -1, -1])}
    steps = TensorDict(
        observation=torch.randn(3, 1),
        action=torch.zeros(3, 1),
        led_to_violation=torch.tensor([True, True, False]),
        safety_discount=torch.full((3,), 0.5),
        next=following | {"terminated": torch.tensor([False, True, True])},
        batch_size=[3],
    )
    loss = ShieldLoss(shield.critic, target, shield.scale, shield.backup)
    outputs = loss(steps)
    assert outputs["target"].tolist() == pytest.approx([0.5, -1, -1])
    assert outputs["loss_critic"].item() == pytest.approx(2 * (0.25 + 20 + 1) / 3)
    shield.critic.layers[-1].weight.data.normal_()
    for term, network in (("loss_critic", shield.critic), ("loss_backup", shield.backup)):
        shield.zero_grad()
        loss(steps)[term].backward()
        assert {x for x in shield.parameters() if x.grad is not None} == set(network.parameters())
    assert all(x.grad is None for x in target.parameters())


def test_before_a_violation_the_gps_head_is_corrected_only_where_it_promises_safety():
    head = torch.nn.Linear(1, 2)
    head.weight.data, head.bias.data = torch.ones(2, 1), torch.zeros(2)
    following = {"margin": torch.tensor([-1, -1, 0.1, 0.8]), "terminated": torch.tensor([1, 1, 1, 0]).bool()}
    following |= {"observation": torch.ones(4, 1, 1), "action_margins": torch.tensor([[0.2, 0.4]] * 4)}
    steps = TensorDict(
        observation=torch.tensor([0.5, -0.1, 0.5, 0.5]).reshape(4, 1, 1),
        action=torch.zeros(4).long(),
        led_to_violation=torch.tensor([True, True, True, False]),
        safety_discount=torch.full((4,), 0.5),
        next=following,
        batch_size=[4],
    )
    outputs = SafetyHeadLoss(head, copy.deepcopy(head))(steps)
    assert outputs["error"].tolist() == pytest.approx([1.5, 0.9, 0.4, 0.1])
    assert outputs["loss_critic"].item() == pytest.approx((20 * 0.5**2 + 0.1**2) / 4)


def test_steps_that_led_to_a_violation_outlast_the_others(monkeypatch):
    monkeypatch.setattr("rl_plugins.data.shield_steps._MOST_STEPS", 50)
    steps = ShieldSteps()
    for t in range(200):
        steps.add({"t": np.array([t, -t])}, np.array([t == 5, False]), np.array([t == 2, False]))
    restored = ShieldSteps()
    restored.load_state_dict(steps.state_dict())
    assert restored.at(restored.kept_rows())["t"].tolist() == [3, 4, 5]
    assert restored.at(restored.rows_since(396))["t"].tolist() == [198, -198, 199, -199]


def test_near_misses_raise_the_reserve_and_other_close_steps_lower_it():
    part = ActionShielding([Limit("cost")], Ramp.observation_space, BOX, None, torch.device("cpu"))
    part.steps.n_added = 6000
    part.shield.reserve.fill_(0.2)
    value, target = torch.tensor([[0.2, 0.9, 0.3, -0.5, 0.9], [0.05, 0.8, 0.25, -0.4, -1]])
    part.adapt_reserve({"value": value, "target": target}, shielding.BatchRows(slice(4), slice(4, None)))
    assert float(part.shield.reserve) == pytest.approx(0.2 * 1.1 * (1 - 0.0005))


def test_the_reserve_stays_above_the_error_of_a_critic_that_is_too_cautious():
    part = ActionShielding([Limit("cost")], Ramp.observation_space, BOX, None, torch.device("cpu"))
    part.steps.n_added, errors = 3000, torch.linspace(0, 0.06, 60)
    for _ in range(200):
        value = part.shield.reserve.expand(60)
        part.adapt_reserve(
            {"value": value, "target": value + errors}, shielding.BatchRows(slice(60), slice(0))
        )
    assert float(part.shield.reserve) == pytest.approx(2 * 0.05, rel=0.07)  # one error in six exceeds 0.05


@pytest.mark.parametrize("space", [BOX, DISCRETE])
def test_a_shield_that_learned_a_log_guards_a_reckless_controller(space, tmp_path):
    env, full = ShieldedEnv(Ramp(space, 1e3), [Limit("cost")], seed=0), 2 if space == DISCRETE else [30]
    torch.manual_seed(0)
    np.random.seed(0)
    env.learn_offline(log_of(space, 200, 1e3))
    env.save(tmp_path / "shield.pt")
    env = ShieldedEnv(Ramp(space, 1e3), [Limit("cost")])
    env.load(tmp_path / "shield.pt")
    env.learning, alarms = False, []
    for seed in range(10):
        env.reset(seed=seed)
        alarms += [env.step(full)[-1]["alarm"] for _ in range(5)]
    assert env.unwrapped.violations == 0
    assert 0 < sum(alarm.intervened for alarm in alarms) < 50
    assert not env.check([90], full)[1].intervened
    action, alarm = env.check([109], full)
    env.export().save(tmp_path / "shield.pt2")
    inputs = torch.tensor([[109.0]] * 3), torch.tensor([full] * 3).to(torch.as_tensor(action).dtype)
    found = torch.export.load(tmp_path / "shield.pt2").module()(*inputs)
    assert [x[0].item() for x in found] == pytest.approx([np.asarray(action).item(), *alarm], abs=1e-4)


# In the hosts


@pytest.mark.parametrize("name", SETTINGS)
def test_a_limit_holds_from_the_first_step_while_the_loss_learns_the_proposals(name):
    model, recipe = with_known_critic(model_of(name)), with_known_critic(recipe_of(name))
    model.learn(32)
    recipe.trainer(total_frames=32, progress_bar=False).train()
    recipe.evaluate(recipe.host.env, 1)
    for env in (model.env.envs[0], recipe.host.env):
        assert max(env.unwrapped.pushes) <= -0.5
    stored = (model.rollout_buffer if name == "PPO" else model.replay_buffer).actions
    for proposals in (stored[:16], recipe.buffer[:]["action"]):
        assert proposals.max() > 0 if name != "PPO" else proposals.max() < 10  # its Gaussian starts at 0
    for logs in (model.recipe.logs(), recipe.host.logs()):
        assert logs["safety/violations"] == 0
        assert logs["safety/intervened"] > 0.3 or name == "PPO"
        assert logs["budget/energy_mean"] <= 2.5


@pytest.mark.parametrize("name", ["DQN", "XQC"])
def test_predict_and_exports_keep_the_limit_and_give_the_alarm(name, tmp_path):
    env = VecNormalize(make_vec_env(partial(Ramp, DISCRETE if name == "DQN" else BOX)))
    model, raw = with_known_critic(model_of(name, env)).learn(12), np.float32([[95], [105], [100]])
    if name == "DQN":
        model.q_net.q_net[-1].bias.data[2] = 50
    else:
        model.policy.actor.forward = lambda seen: (1 + 0 * seen, 1 + 0 * seen)
    action, _, alarm = model.predict(env.normalize_obs(raw), deterministic=True, return_alarm=True)
    assert (action <= (0 if name == "DQN" else 15)).all()
    assert alarm.intervened.all()
    single = model.predict(env.normalize_obs(raw[0]), deterministic=True, return_alarm=True)[2]
    assert single == pytest.approx(Alarm(alarm.margin[0], True, False))
    exported = model.export()
    plain, _ = exported(torch.tensor(raw), (), torch.ones(3, dtype=torch.bool))
    np.testing.assert_allclose(plain, action, rtol=1e-5)
    exported.with_alarm().to_onnx(tmp_path / "policy.onnx", raw)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    found = session.run(["action", *Alarm._fields], {"observation": raw, "is_first": np.ones(3, bool)})
    for ours, theirs in zip(found, (action, *alarm), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_recipes_export_and_a_copy_of_its_policy_keep_the_limit():
    recipe = with_known_critic(recipe_of("SAC"))
    action, _, *alarm = recipe.export().with_alarm()(torch.full((2, 1), 100.0), (), torch.ones(2).bool())
    assert (action <= 15).all()
    assert (alarm[0] >= 0.5).all()
    assert recipe.host.env.rollout(4, copy.deepcopy(recipe.policy))["action"].max() <= 15


def test_the_gp_shield_takes_a_limit_and_gives_the_same_alarm():
    model = sb3.GPBoundedDQN("MlpPolicy", SixValues(DISCRETE), constraints=[Limit("cost", 0.25)], **REPLAY)
    assert (model.act, model.cost_key, model.cost_limit) == ("shield", "cost", 0.25)
    seen = np.float32([[95], [109]])
    action, _, alarm = model.learn(16).predict(seen, deterministic=True, return_alarm=True)
    np.testing.assert_allclose(alarm.margin, model.safety_values(seen)[[0, 1], action])
    _, _, *exported = model.export().with_alarm()(
        torch.tensor(seen), (torch.zeros(2).long(),), torch.ones(2).bool()
    )
    np.testing.assert_allclose(np.stack(exported), np.stack(alarm), atol=1e-5)


def test_a_budget_prices_the_gps_bounds():
    model = model_of("GPBoundedDQN", Ramp(DISCRETE), gp_kwargs={"capacity": 8, "fit_interval": None}).learn(
        32
    )
    recipe, prices = model.recipe, model._constraints.prices
    assert model.act == "shield" and model.constraints == BOTH[1:] and not prices.are_zero
    draw = (replay := recipe.replay).draw(8)
    bounds = recipe.feeding.head_rewards(replay, draw, model.beta, 1, None).numpy()
    expected = prices.priced(bounds, [getattr(replay, "cost:energy")[draw.rows, draw.envs]])
    np.testing.assert_allclose(recipe.batch_at(replay, draw).leaves["next", "reward"], expected)


class CostSteps(Steps):
    def agent_entries(self):
        step, entries = self.locals["constrained"], super().agent_entries()
        entries |= {"unclipped_action": step.taken} if "unclipped_action" in entries else {}
        entries["is_deterministic"] = np.zeros(2, bool) if step.deterministic is None else step.deterministic
        return entries | {"proposed_action": self.locals["buffer_actions"]}


@pytest.mark.parametrize("name", ["DQN", "XQC"])
def test_both_hosts_train_to_the_same_weights(name):
    make = partial(Ramp, DISCRETE if name == "DQN" else BOX)

    def wrapped():
        env = GymWrapper(make(), categorical_action_encoding=True).set_info_dict_reader(CostReader("cost"))
        return env.set_info_dict_reader(CostReader("energy"))

    model = model_of(name, make_vec_env(make, 2), n_steps=2, learning_rate=3e-3)
    recipe = recipe_of(name, SerialEnv(2, wrapped), n_steps=2, learning_rate=3e-3)

    def pairs():
        yield from zip(tensors(model.policy), tensors(recipe.networks), strict=True)
        yield from zip(tensors(model._constraints.shield), tensors(recipe.constraints.shield), strict=True)

    assert_same_training(model, recipe, pairs, 48, CostSteps(("cost", "energy")))
    assert recipe.constraints.prices.logs() == pytest.approx(model._constraints.prices.logs())
    assert not recipe.constraints.prices.are_zero


def test_a_traced_run_is_the_eager_one():
    eager, traced = (model_of("DQN", compile=mode).learn(48)._constraints for mode in (False, "trace"))
    assert traced.shielding._learner.n_graphs == len(traced.shielding._traced.graphs) == 1
    torch.testing.assert_close(tensors(traced.shield), tensors(eager.shield))
    traced.shield.reserve = torch.tensor(-9.0)  # the graph's shortcut must notice a new tensor
    _, alarm = traced.shielding.act(np.float32([[109]]), np.array([2]), None, True, "trace")
    assert traced.shielding._shortcut is not None and not alarm.no_safe_action


def test_files_hold_the_constraints_whole(tmp_path):
    model, path = model_of("SAC").learn(40), tmp_path / "model.zip"
    model.save(path)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded, fresh = sb3.SAC.load(path, Ramp()), model_of("SAC")
    fresh.set_parameters(path)
    recipe, resumed = recipe_of("SAC"), recipe_of("SAC")
    recipe.trainer(total_frames=40, progress_bar=False).train()
    torch.save(recipe.state_dict(), tmp_path / "recipe.pt")
    resumed.load_state_dict(torch.load(tmp_path / "recipe.pt"))
    pairs = [(model._constraints, x._constraints) for x in (loaded, fresh, copy.deepcopy(model))]
    for one, other in [*pairs, (recipe.constraints, resumed.constraints)]:
        assert one.logs() == other.logs()
        assert one.prices.state_dict() == other.prices.state_dict()
        torch.testing.assert_close(tensors(one.shield), tensors(other.shield))
        np.testing.assert_equal(one.shielding.steps.columns, other.shielding.steps.columns)
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    loaded.learn(8, reset_num_timesteps=False)
    assert b"ShieldSteps" not in pickle.dumps(model.export())  # an export holds no data

    lower = sb3.SAC.load(path, constraints=[Limit("cost", -0.5)])._constraints.shielding
    assert lower.steps.n_kept > model._constraints.shielding.steps.n_kept
    assert lower._learner.n_updates == 40
    with pytest.raises(ValueError, match="learned behind a shield"):
        sb3.SAC.load(path, constraints=[])
    with pytest.raises(ValueError, match=r"limits on \['cost'\], and this one on \['energy'\]"):
        sb3.SAC.load(path, constraints=[Limit("energy")])


def test_a_trained_policy_can_go_behind_a_new_shield_that_starts_from_a_log(tmp_path):
    model_of("DQN", constraints=None).learn(16).save(tmp_path / "model.zip")
    model = sb3.DQN.load(tmp_path / "model.zip", constraints=[Limit("cost")])
    assert model.predict(np.float32([100]), return_alarm=True)[2] == (0, False, True)
    for agent in (model, recipe := recipe_of("DQN", constraints=[Limit("cost")])):
        agent.learn_offline(log_of(DISCRETE, 20), 0)
    for part in (model._constraints.shielding, recipe.constraints.shielding):
        assert len(part.steps) == part._learner.n_updates == 20


def test_both_hosts_and_the_wrapper_take_six_values():
    model = model_of(
        "PPO", make_vec_env(lambda: gym.make(EnvSpec("Six-v0", SixValues, max_episode_steps=3)), 2)
    ).learn(32)
    recipe = recipe_of("SAC", GymWrapper(SixValues()))
    recipe.trainer(total_frames=4, progress_bar=False).train()
    (env := ShieldedEnv(SixValues(), [Limit("cost")])).reset(seed=0)
    assert env.step([10])[-1]["cost"] == env.unwrapped.x - 1
    assert (len(model._constraints.shielding.steps), len(recipe.constraints.shielding.steps)) == (32, 4)


class TakesSix(TimeLimit):
    """As Safety-Gymnasium's own time limit does."""

    def step(self, action):
        observation, reward, cost, terminated, truncated, info = self.env.step(action)
        return observation, reward, cost, terminated, truncated, info


def test_six_values_pass_their_own_wrappers_and_evaluation_and_hide_no_attribute():
    model = model_of("SAC", DummyVecEnv([lambda: TakesSix(OrderEnforcing(SixValues()), 9)])).learn(2)
    assert evaluate_policy(model, Monitor(SixValues()), 1)[0] != 0
    assert len(recipe_of("SAC").evaluate(GymWrapper(SixValues()), 1)) == 1
    model_of("SAC", env := DummyVecEnv([Ramp])).learn(2)
    env.set_attr("unit", 3)
    assert env.envs[0].unwrapped.unit == recipe_of("SAC", GymWrapper(Ramp(unit=3))).host.env.unit == 3


def test_the_export_of_a_squashed_ppo_is_shielded_and_holds_no_readings():
    model = with_known_critic(model_of("PPO", use_sde=True, policy_kwargs={"squash_output": True}))
    model._constraints.shield.scale.measure(seen := torch.tensor([[123.0], [124.0]]))
    action, exported = model.predict(seen.numpy(), deterministic=True)[0], model.export()
    np.testing.assert_allclose(exported(seen, (), torch.ones(2).bool())[0], action, rtol=1e-5)
    assert (action <= 15).all()
    assert not any((x == 123).any() for x in exported.buffers())


def test_a_shield_stores_a_logs_masks_and_keeps_the_dtype_of_its_space():
    space = spaces.Dict(x=Ramp.observation_space, mask=spaces.MultiBinary(3))
    model = sb3.DQN(
        "MultiInputPolicy", (space, DISCRETE), action_mask_key="mask", constraints=BOTH[:1], **REPLAY
    )
    seen = {"x": np.array([[1], [2]]), "mask": np.array([[1, 1, 0], [1, 0, 0]])}
    log = {"observations": seen, "next_observations": seen, "actions": [0, 0], "rewards": [0, 0]}
    columns = model.learn_offline(log | {"infos": {"cost": [-1, -2]}}, 0)._constraints.shielding.steps.columns
    np.testing.assert_equal(columns["next", "action_mask"][:2], seen["mask"])
    assert columns["observation", "x"].dtype == np.float32


def test_a_saved_shield_keeps_its_need_of_masks_and_its_bounds(tmp_path):
    masked = Ramp(DISCRETE)
    masked.action_masks = lambda: [1, 1, 0]
    (env := ShieldedEnv(masked, BOTH[:1])).reset()
    env.step(0)
    env.save(tmp_path / "masked.pt")
    (env := ShieldedEnv(masked, BOTH[:1])).load(tmp_path / "masked.pt")
    assert env.export().takes_masks
    ShieldedEnv(Ramp(), BOTH[:1]).save(tmp_path / "box.pt")
    with pytest.raises(ValueError, match="other bounds"):
        ShieldedEnv(Ramp(spaces.Box(-1, 1)), BOTH[:1]).load(tmp_path / "box.pt")


def test_a_recording_holds_the_action_that_a_shielded_env_took(tmp_path):
    shielded = ShieldedEnv(Ramp(), BOTH[:1])
    env = sb3.VecRecorder(DummyVecEnv([lambda: with_known_critic(shielded)]), tmp_path / "steps", 1)
    env.reset()
    env.step(np.float32([[30]]))
    env.close()
    assert load_recording(tmp_path / "steps")["action"].item() / 10 - 2 == pytest.approx(
        shielded.unwrapped.pushes[0]
    )


# Budgets


def test_an_episode_counts_whole_when_workers_take_turns():
    recipe, batches = recipe_of("SAC", constraints=BOTH[1:], total_frames=10), []
    for worker in range(2):
        env = GymWrapper(Ramp()).set_info_dict_reader(CostReader("energy"))
        steps = env.rollout(5, TensorDictModule(lambda: torch.tensor([15.0]), [], ["action"]))
        batches.append(steps.set(("collector", "traj_ids"), torch.full((5,), worker)).split(3))
    for turn in zip(*batches, strict=True):
        for batch in turn:
            recipe.learn_from(batch)
    assert recipe.logs()["budget/energy_mean"] == 2.5


def test_a_price_has_worked_values():
    prices = Prices([Budget("energy", 4.0)])
    for done in (False, True):
        prices.on_step(np.array([-3.0]), np.array([[5.0]]), np.array([done]), 4)
    error = (10 - 4) / 6 + 0.25
    price = np.expm1(0.5 * error * 2 / 4 + 0.5 * error) * 3 / 5
    assert prices.logs() == pytest.approx({"energy_mean": 10, "energy_price": price})
    assert prices.priced(np.array([1.0]), [np.array([2.0])]) == pytest.approx(
        (1 - 2 * price) / (1 + price * 5 / 3)
    )


@settings(max_examples=5)
@given(st.floats(-4, 4), st.floats(-4, 4), st.floats(0.1, 30))
def test_a_price_brings_a_lagging_policy_to_its_budget_in_any_units(rewards, costs, needed):
    rewards, costs, cost, seen = 10**rewards, 10**costs, 2.0, []
    prices = Prices([Budget("energy", costs)])
    for _ in range(3000):
        cost += (2 / (1 + prices.controls[0].price * costs / rewards / needed) - cost) / 50
        prices.on_step(np.array([rewards]), np.array([[costs * cost]]), np.array([True]), 50)
        seen.append(cost)
    assert 0.9 < np.mean(seen[-500:]) < 1


@pytest.mark.parametrize("extra", [0.6, -0.6])
def test_a_budget_holds_for_whichever_policy_costs_more(extra):
    prices, cost, turns = Prices([Budget("energy", 1.0)]), 2.0, []
    for _ in range(3000):
        cost += (2 / (1 + prices.controls[0].price) - cost) / 50
        turns.append(prices.deterministic_envs(1) is not None)
        prices.on_step(np.ones(1), np.array([[cost + extra * turns[-1]]]), np.array([True]), 50)
    assert sum(turns) == 3000 / 8
    assert 0.9 < cost + max(extra, 0) < 1
    assert prices.logs()["energy_deterministic"] == pytest.approx(cost + extra, abs=0.01)


@pytest.mark.parametrize("host", ["sb3", "torchrl"])
@pytest.mark.parametrize("name", ["DQN", "SAC", "PPO"])
def test_every_eighth_episode_near_a_budget_is_deterministic(name, host):
    """Replay learns from those actions. A rollout keeps the drawn ones, whose probabilities it holds."""
    space = DISCRETE if name == "DQN" else spaces.Box(-9, 9, (1,))
    (env := Ramp(space)).reset(seed=0)
    taken, seen = [], np.float32([0])
    env.reset = lambda **_: (seen, {})
    env.step = lambda x: taken.append(np.sum(x)) or (seen, 0.0, False, len(taken) % 2 == 0, {"energy": 1.0})
    fixed = {"constraints": BOTH[1:], "learning_rate": 1e-30} | (
        {"exploration_final_eps": 1} if name == "DQN" else {}
    )
    if host == "sb3":
        model = model_of(name, env, **fixed).learn(32)
        best = model.predict(seen, deterministic=True)[0].item()
        stored = (
            model.rollout_buffer.actions.ravel()
            if name == "PPO"
            else model.replay_buffer.actions.ravel()[16:32]
        )
    else:
        recipe = recipe_of(name, GymWrapper(env, categorical_action_encoding=True), **fixed)
        taken.clear()
        recipe.trainer(total_frames=32, progress_bar=False).train()
        best = recipe.export()(torch.tensor(seen)[None], (), torch.ones(1).bool())[0].item()
        stored = recipe.buffer[:]["action"].ravel()[-16:].numpy()
    is_best = np.isclose(taken[16:], best, atol=1e-5)
    assert is_best[14:].all()
    assert is_best[:14].mean() < (0.7 if name == "DQN" else 0.01)
    assert np.allclose(stored[14:] * (9 if name == "SAC" else 1), best, atol=1e-5) == (name != "PPO")


def test_a_deterministic_episode_that_walks_in_circles_goes_on_by_exploring():
    prices, lengths = Prices([Budget("energy", 1.0)]), [0]
    prices.deterministic_envs(4), prices.cut([0])  # as in a file that was saved with more environments
    for _ in range(30):
        lengths[-1] += 1
        ends = prices.deterministic_envs(1) is None and lengths[-1] >= 3
        prices.on_step(np.ones(1), np.ones((1, 1)), np.array([ends]), 50)
        lengths += [0] * ends
    assert lengths[:6] == [3, 3, 3, 8, 3, 3]


def test_short_calls_of_a_trainer_still_measure_the_deterministic_policy():
    recipe = recipe_of("SAC", constraints=BOTH[1:], learning_starts=99)
    for frames in range(20, 80, 20):
        recipe.trainer(total_frames=frames, progress_bar=False).train()
    assert "budget/energy_deterministic" in recipe.logs()


def test_a_deterministic_episode_goes_through_an_overridden_predict():
    model = model_of("DQN", constraints=[Budget("energy", 0.0)], learning_starts=0, gradient_steps=0)
    model.q_net.q_net[-1].bias.data[2] = 50
    model.predict = lambda seen, state, *_, **__: (np.zeros(len(seen), int), state)
    assert set(model.learn(40).env.envs[0].unwrapped.pushes) == {-1}
    assert "budget/energy_deterministic" in model.recipe.logs()


@pytest.mark.parametrize("name", ["XQC", "PPO"])
def test_a_budget_changes_a_run_only_if_it_binds(name):
    free, slack, tight = (
        model_of(name, constraints=x).learn(32)
        for x in (None, [Budget("energy", 99)], BOTH[1:] if name == "XQC" else [Budget("cost", -99)])
    )
    torch.testing.assert_close(tensors(slack.policy), tensors(free.policy), rtol=0, atol=0)
    assert not all(map(torch.equal, tensors(tight.policy), tensors(free.policy)))


def test_both_hosts_price_a_rollout_alike():
    budget = [Budget("cost", -99)]
    model, recipe = model_of("PPO", constraints=budget), recipe_of("PPO", constraints=budget)
    for agent, part in ((model, model._constraints), (recipe, recipe.constraints)):
        part.prices.on_step = lambda *_: None
        part.prices.controls[0].price = 2.0
        model.learn(16) if agent is model else recipe.trainer(total_frames=16, progress_bar=False).train()
    steps = recipe.buffer["next"]
    torch.testing.assert_close(steps["reward"][..., 0], -1 - 2 * steps["cost"])  # the push is clipped to -1
    buffer = model.rollout_buffer
    following = (buffer.observations.ravel()[1:4] - 100) / 10
    np.testing.assert_allclose(buffer.rewards[:3, 0], -1 - 2 * (following - 1), atol=1e-4)


# Bad input


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Limit(0.0), "first argument is a key of info"),
        (lambda: Budget("cost", float("nan")), "must be a finite number"),
        (
            lambda: model_of("SAC", constraints=Limit("cost")),
            "constraints must be a list of Limit and Budget",
        ),
        (lambda: recipe_of("SAC", constraints=[Limit("a"), Limit("a", 1)]), "at most one of each for a key"),
        (lambda: model_of("PPO", constraints=[Budget("fuel", 1)]).learn(1), "info has no 'fuel'"),
        (lambda: model_of("SAC", Ramp(unit=np.nan)).learn(1), r"info\['cost'\] must be one finite number"),
        (lambda: recipe_of("SAC", constraints=[Limit("fuel")]).trainer(4).train(), "info has no 'fuel'"),
        (lambda: recipe_of("PPO", GymWrapper(Ramp(unit=np.nan))).trainer(4).train(), "finite"),
        (lambda: model_of("PPO", Ramp(spaces.MultiBinary(2))), "needs Discrete actions or a bounded Box"),
        (lambda: model_of("SAC", Ramp(spaces.Box(0, 3, dtype=int))), "a bounded Box of floats"),
        (lambda: sb3.option_from(model_of("PPO", Ramp(DISCRETE)), deterministic=False), "bypass its shield"),
        (lambda: model_of("DQN").learn_offline(log_of(DISCRETE, 2), 1), "a log has none of those"),
        (lambda: model_of("SAC", constraints=None).predict([0], return_alarm=True), "Only a shield raises"),
        (lambda: sb3.OptionDQN("MlpPolicy", Ramp(DISCRETE), constraints=BOTH), "ShieldedEnv"),
        (
            lambda: sb3.GPBoundedDQN("MlpPolicy", Ramp(DISCRETE), constraints=[Limit("a"), Limit("b")]),
            "keeps one Limit",
        ),
        (lambda: ShieldedEnv(Ramp(), BOTH), "Only a learning agent can keep a Budget"),
        (lambda: ShieldedEnv(Ramp(), BOTH[:1]).check([np.nan], [20]), "needs a finite observation"),
        (lambda: ShieldedEnv(Ramp(DISCRETE), BOTH[:1]).check([0], 3), r"3 is not one of Discrete\(3\)"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        make()
