"""Action masks, from the observation and from ``action_masks()``, for every discrete class."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from rl_plugins import sb3
from rl_plugins._util.batch import as_tensordict
from rl_plugins._util.spaces import action_sizes
from tests.sb3.runs import assert_same, each, tiny, weights
from tests.sb3.test_contract import META, SETTINGS

ON_POLICY = [sb3.PPO, sb3.A2C, sb3.OptionCritic, sb3.ProximalOptionCritic]
VARIANTS = [
    *((kind, {}) for kind in SETTINGS if kind not in (sb3.SAC, sb3.XQC)),
    (sb3.DQN, {"noisy": False, "dueling": False, "exploration_initial_eps": 0.5, "exploration_fraction": 1}),
    (sb3.GPBoundedDQN, {"act": "safe", "safety_threshold": 0.0}),
    (sb3.PEARL, {"base": "dqn", "exploration_eps": 0.5}),
    (sb3.VariBAD, {"base": "dqn", "exploration_eps": 0.5, "warmup_repeat": 1.0, "learning_starts": 24}),
]


class Strict(gym.Env):
    """Shows its mask, reuses that array, and raises at an illegal action. Every other episode times out."""

    def __init__(self, action_space=None, as_key=False):
        self.action_space = action_space or spaces.Discrete(4)
        self.sizes, self.as_key, self.episode = action_sizes(self.action_space), as_key, 0
        self.mask = np.ones(sum(self.sizes), np.int8)
        shown = spaces.Box(0, 1, self.mask.shape)
        self.observation_space = (
            spaces.Dict(x=shown, legal=spaces.MultiBinary(len(self.mask))) if as_key else shown
        )
        if not as_key:
            self.action_masks = lambda: self.mask

    def parts(self):
        return np.split(self.mask, np.cumsum(self.sizes)[:-1])

    def observe(self):
        for part in self.parts():
            part[:] = self.np_random.random(len(part)) < 0.3
            part[self.np_random.integers(len(part))] = 1
        shown = self.mask.astype(np.float32)
        return {"x": shown, "legal": self.mask} if self.as_key else shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episode = 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        assert all(part[int(a)] for part, a in zip(self.parts(), np.ravel(action), strict=True)), "illegal"
        self.t += 1
        ended = self.t == 3
        return self.observe(), float(np.sum(action)), ended and self.episode % 2 == 0, ended, {}


class InInfo(Strict):
    """Gives its mask as Gymnasium's Taxi does."""

    def __init__(self, action_space=None):
        super().__init__(action_space)
        del self.action_masks

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask}


def masked(algorithm, as_key=False, space=None, policy=None, **kwargs):
    env = make_vec_env(partial(Strict, space, as_key), 2)
    kwargs |= {"action_mask_key": "legal"} if as_key else {}
    return tiny(algorithm, env, policy or ("MultiInputPolicy" if as_key else "MlpPolicy"), **kwargs)


@pytest.mark.parametrize("as_key", [False, True], ids=["method", "key"])
@pytest.mark.parametrize(("algorithm", "settings"), VARIANTS, ids=lambda x: getattr(x, "__name__", ""))
def test_no_action_is_illegal_in_learning_or_after_loading(algorithm, settings, as_key, tmp_path):
    model = masked(algorithm, as_key, compile="trace", **settings)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(64, log_interval=1).save(tmp_path / "model")
    assert model.learner.n_graphs == 1
    assert_same(weights(masked(algorithm, as_key, **settings).learn(64)), weights(model), 1e-5)
    loaded, env = algorithm.load(tmp_path / "model"), model.get_env()
    for deterministic in (False, True):
        assert evaluate_policy(loaded, env, 6, deterministic, return_episode_rewards=True)[1] == [3] * 6
    if algorithm in META:
        assert sb3.evaluate_adaptation(loaded, env, [0, 1], check_tasks=False).shape == (2, 3)


@each(ON_POLICY)
@pytest.mark.parametrize("as_key", [False, True], ids=["method", "key"])
def test_each_part_of_an_action_has_its_own_mask_under_a_memory_too(algorithm, as_key):
    policy = "MultiInputLstmPolicy" if as_key else "MlpLstmPolicy"
    small = {"net_arch": [4], "lstm_hidden_size": 4}
    model = masked(algorithm, as_key, spaces.MultiDiscrete([3, 2]), policy, policy_kwargs=small).learn(32)
    assert all(np.isfinite(x).all() for x in weights(model).values())


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2)])
@pytest.mark.parametrize("as_key", [False, True], ids=["method", "key"])
def test_ppo_scores_actions_under_the_masks_that_they_were_drawn_with(space, as_key):
    """At the start the policy is uniform, so the entropy is the log of the number of legal actions."""
    model = masked(sb3.PPO, as_key, space, learning_rate=0.0, n_steps=16, batch_size=32).learn(32)
    shown = model.rollout_buffer.observations
    masks = (shown["x"] if as_key else shown).reshape(32, -1)
    counts = [part.sum(-1) for part in np.split(masks, np.cumsum(action_sizes(space))[:-1], -1)]
    outputs = model.recipe.last_update.outputs
    assert outputs["entropy"].item() == pytest.approx(np.log(counts).sum(0).mean(), abs=1e-3)
    assert outputs["kl_approx"].item() == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_a_target_maximizes_over_the_actions_that_were_legal_where_the_step_led(n_steps):
    model = masked(sb3.DQN, n_steps=n_steps, noisy=False, double=False, prioritized=False, batch_size=64)
    batch = as_tensordict(model.learn(48).recipe.last_batch)
    going_on = ~batch["next", "terminated"].flatten()
    legal = batch["next", "observation"].bool()
    assert torch.equal(batch["next", "action_mask"][going_on], legal[going_on])
    best = model.q_net_target(batch["next", "observation"]).masked_fill(~legal, -torch.inf).amax(-1)
    discount = batch["n_step_discount"].flatten() if n_steps > 1 else model.gamma
    target = batch["next", "reward"].flatten() + discount * best * going_on
    chosen = model.q_net(batch["observation"]).gather(-1, batch["action"]).flatten()
    assert model.learner.loss(batch)["loss"].item() == pytest.approx((chosen - target).square().mean().item())


@pytest.mark.parametrize("kind", [Strict, InInfo])
@pytest.mark.parametrize("vec_env", [DummyVecEnv, SubprocVecEnv])
def test_the_mask_at_a_time_limit_is_the_final_states_own(kind, vec_env):
    options = {"start_method": "fork"} if vec_env is SubprocVecEnv else {}
    env = make_vec_env(partial(kind, spaces.Discrete(9)), 2, vec_env_cls=vec_env, vec_env_kwargs=options)
    model = tiny(sb3.DQN, env).learn(20).learn(28, reset_num_timesteps=False)
    buffer = model.replay_buffer
    read = (buffer.dones == buffer.timeouts)[:24]
    assert buffer.timeouts[:24].sum() == 8
    np.testing.assert_array_equal(buffer.next_action_masks[:24][read], buffer.next_observations[:24][read])
    assert evaluate_policy(model, env, 5, return_episode_rewards=True)[1] == [3] * 5
    env.close()


def test_a_vec_env_that_loses_the_final_mask_is_refused():
    class Own(SubprocVecEnv):
        def step_wait(self):
            return super().step_wait()

    env = Own([Strict], "fork")
    with pytest.raises(ValueError, match="last action mask"):
        tiny(sb3.DQN, env).learn(24)
    env.close()


@each([sb3.DQN, sb3.OptionDQN, sb3.PPO, sb3.OptionCritic, sb3.VariBAD])
def test_masks_in_info_give_the_run_that_the_method_gives(algorithm):
    model = tiny(algorithm, make_vec_env(InInfo, 2)).learn(48)
    assert_same(weights(model), weights(masked(algorithm).learn(48)))
    with model.masks_from(env := InInfo()):
        with pytest.raises(ValueError, match="reset and step the environment within"):
            model.predict(np.ones(4))
        observation, _ = env.reset(seed=0)
        for _ in range(3):
            observation = env.step(model.predict(observation)[0])[0]
    assert env.t == 3 and "step" not in vars(env)


def test_taxi_takes_no_forbidden_action():
    class Checked(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    name = next(name for name in gym.registry if name.startswith("Taxi"))
    model = tiny(sb3.DQN, Checked(gym.make(name, max_episode_steps=10))).learn(40)
    assert evaluate_policy(model, Checked(gym.make(name, max_episode_steps=10)), 2, warn=False)[0] == -10


def test_masks_that_come_and_go_are_refused():
    class NotAtReset(InInfo):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {}

        def step(self, action):
            return super().step(self.mask.argmax())

    with pytest.raises(ValueError, match="some states but not for others"):
        tiny(sb3.A2C, NotAtReset()).learn(8)
    model, unmasked = masked(sb3.DQN).learn(8), make_vec_env(partial(Strict, None, False), 2)
    for env in unmasked.envs:
        env.unwrapped.step = lambda _, env=env.unwrapped: Strict.step(env, env.mask.argmax())
        del env.unwrapped.action_masks
    model.set_env(unmasked)
    with pytest.raises(ValueError, match="has neither"):
        model.learn(8)
    model = tiny(sb3.DQN, unmasked).learn(8)
    model.set_env(make_vec_env(Strict, 2))
    with pytest.raises(ValueError, match="steps without action masks"):
        model.learn(8)
    model.replay_buffer.reset()
    assert model.learn(8).replay_buffer.next_action_masks[:4].any(-1).all()


def test_a_resumed_pearl_stores_true_masks_and_names_a_change_of_masking():
    model = masked(sb3.PEARL).learn(4)
    for _ in range(6):
        model.learn(8, reset_num_timesteps=False)
    steps = model.replay_buffer.state_dict()["transitions"]["transitions"]
    following, going_on = steps["next"], ~steps["next"]["terminated"].flatten()
    assert (
        torch.equal(steps["action_mask"], steps["observation"].bool()) and following["done"][going_on].any()
    )
    assert torch.equal(following["action_mask"][going_on], following["observation"].bool()[going_on])
    model.use_masking = False
    with pytest.raises(ValueError, match="use_masking"):
        model.learn(8, reset_num_timesteps=False)


def test_a_key_must_forbid_what_the_method_does():
    env = Strict(as_key=True)
    env.action_masks = lambda: env.mask
    model = tiny(sb3.A2C, env, "MultiInputPolicy", action_mask_key="legal").learn(16)
    env.action_masks = lambda: np.arange(4) == env.mask.argmax()
    with pytest.raises(ValueError, match="'legal' allows an action"):
        model.learn(40)


def test_masks_of_several_parts_as_gymnasium_writes_them_and_in_shapes_that_only_add_up():
    model = masked(sb3.A2C, space=spaces.MultiDiscrete([3, 2]))
    assert model.predict(np.ones(5), action_masks=([0, 0, 1], [1, 0]))[0].tolist() == [2, 0]
    model = masked(sb3.A2C, space=spaces.MultiBinary(2))
    for shape in ((2, 2), (4, 2)):
        with pytest.raises(ValueError, match="needs 4 entries"):
            model.predict(np.ones((2, 4)), action_masks=np.ones(shape))


@pytest.mark.parametrize("kind", [Strict, InInfo])
def test_sb3s_callback_evaluates_under_masks_and_a_forgotten_mask_is_refused(kind):
    callback = EvalCallback(make_vec_env(kind, 3), eval_freq=4, verbose=0)
    model = tiny(sb3.OptionCritic, make_vec_env(kind, 2)).learn(16, callback)
    assert callback.last_mean_reward > 0
    with pytest.raises(ValueError, match="predict\\(\\) got none"):
        model.predict(np.ones(4))


@each(kind for kind in SETTINGS if kind not in (sb3.SAC, sb3.XQC))
def test_masking_can_be_turned_off_and_predict_still_takes_masks(algorithm):
    model = masked(algorithm, use_masking=False)
    with pytest.raises(AssertionError, match="illegal"):
        model.learn(200)
    assert model.predict(np.ones((4, 4)), action_masks=np.eye(4))[0].tolist() == [0, 1, 2, 3]
    assert model.predict(np.ones(4), action_masks=[False, False, True, False])[0] == 2
    bad = {"needs 4 entries": [1, 0, 1], "no valid action": [0] * 4, "holds 1 for": [0, 0, -np.inf, 0]}
    for message, mask in bad.items():
        with pytest.raises(ValueError, match=message):
            model.predict(np.ones(4), action_masks=mask)


def test_masks_reach_a_users_subclasses_or_say_why_not():
    class OwnPolicy(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return (self.get_distribution(observation).distribution.probs > 0).sum(-1)

    class OwnBuffer(RolloutBuffer):
        def get(self, batch_size=None):
            return super().get(batch_size)

    class OwnPredict(sb3.DQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)

    class OwnTrain(sb3.A2C):
        def train(self):
            pass

    model, mask = masked(sb3.PPO, policy=OwnPolicy).learn(32), torch.tensor([[True, False, True, False]])
    assert model.predict(np.ones(4), action_masks=mask)[0] == 2
    assert model.export()(torch.ones(1, 4), (), mask[:, 0], mask)[0] == 2
    with pytest.raises(TypeError, match=r"OwnBuffer.get\(\) would leave out"):
        masked(sb3.A2C, rollout_buffer_class=OwnBuffer).learn(8)
    for env in (Strict(), InInfo()):
        evaluate_policy(
            OwnPredict("MlpPolicy", env, learning_starts=4, buffer_size=50).learn(32), env, warn=False
        )
    with pytest.raises(TypeError, match="without the action_masks"):
        OwnTrain("MlpPolicy", Strict()).learn(10)
    with pytest.raises(TypeError, match="must subclass"):
        masked(sb3.PPO, as_key=True, policy=OwnPolicy)


@each([sb3.PPO, sb3.OptionCritic, sb3.PEARL])
def test_a_key_that_cannot_be_a_mask_is_named(algorithm):
    with pytest.raises(ValueError, match="'legal' must be a key"):
        tiny(algorithm, action_mask_key="legal")
    env = Strict(as_key=True)
    env.action_space = spaces.Discrete(3)
    with pytest.raises(ValueError, match=r"must be \(3,\)"):
        tiny(algorithm, env, "MultiInputPolicy", action_mask_key="legal")
    with pytest.raises(ValueError, match="needs discrete actions"):
        tiny(sb3.SAC).predict(np.ones(3), action_masks=[1])
