"""The builders, on environments and settings as people write them."""

import pickle
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl.envs import (
    Compose,
    GymEnv,
    GymWrapper,
    SerialEnv,
    StepCounter,
    default_info_dict_reader,
)

from rl_plugins import builders, data, recipes
from rl_plugins.envs import TaskCycle
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import RewardModel
from tests import test_torchrl_pipelines as pipelines
from tests.meta_support import Echo
from tests.support import Toy, transitions
from tests.test_torchrl_pipelines import collector_for, weights

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
BOX = spaces.Box(-1, 1, (3,))
FORMS = {
    "alone": GymWrapper,
    "transformed": lambda env: GymWrapper(env).append_transform(StepCounter()),
    "batched": lambda env: SerialEnv(2, partial(GymWrapper, env)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (BOX, spaces.Discrete(3, start=-1), "start of the action space.*TransformAction"),
        (BOX, spaces.MultiDiscrete([2, 3], start=[0, 1]), "start of the action space"),
        (spaces.Dict(observation=spaces.Discrete(3, start=-1)), None, "TransformObservation"),
    ],
)
def test_a_start_that_torchrl_drops_is_refused(form, observations, actions, message):
    toy = Toy(observations, actions)
    toy.observe = lambda: {"observation": 0} if isinstance(observations, spaces.Dict) else BOX.sample()
    with pytest.raises(ValueError, match=message):
        builders.build_option_critic(FORMS[form](toy))


def with_a_part(name):
    return GymWrapper(Toy(spaces.Dict({"observation": BOX, name: spaces.Box(5, 6)})))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (builders.build_option_critic, "previous_option"),
        (builders.build_dqn, "action_value"),
        (builders.build_dqn, "is_init"),
        (builders.build_ensemble, "member"),
        (builders.build_gp_bounded, "action_value"),
        (builders.build_actor_critic, "logits"),
        (builders.build_sac, "priority_weight"),
        (builders.build_pearl, "task_latent"),
        (builders.build_varibad, "task_belief"),
    ],
)
def test_a_part_that_would_be_overwritten_or_misread_is_named(build, name):
    with pytest.raises(ValueError, match=f"already has entries named .'{name}'"):
        build(with_a_part(name))


@pytest.mark.parametrize("name", ["items", "steps", "logits"])
def test_any_other_name_is_kept(name):
    env = with_a_part(name)
    policy, _, buffer = pipelines.gp_bounded(env)
    buffer.extend(env.rollout(5, policy))
    assert buffer.sample()[name].min() >= 5


class Reusing(Toy):
    """Counts steps in one array, inside one observation and one info."""

    def __init__(self, is_dict):
        box, self.count = spaces.Box(0, 9, (1,)), np.zeros(1, np.float32)
        super().__init__(spaces.Dict(observation=box) if is_dict else box, length=4)
        self.observation, self.info = (
            {"observation": self.count} if is_dict else self.count,
            {"t": self.count},
        )

    def observe(self):
        self.count[:] = self.t
        return self.observation

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("is_dict", [False, True])
def test_an_environment_may_reuse_its_arrays_and_dicts(is_dict):
    env = GymWrapper(Reusing(is_dict))
    env.set_info_dict_reader(default_info_dict_reader(["t"], [env.observation_spec["observation"]]))
    policy, _ = builders.build_dqn(env.append_transform(StepCounter()))
    for each in (env, pickle.loads(pickle.dumps(env))):
        batch = next(iter(collector_for(each, policy)))
        assert batch["observation"].flatten().tolist() == [0, 1, 2, 3] * 4
        assert batch["next", "observation"].flatten().tolist() == [1, 2, 3, 4] * 4
        assert batch["next", "t"].equal(batch["next", "observation"])


@pytest.mark.parametrize("build", [builders.build_sac, builders.build_pearl, builders.build_option_critic])
def test_the_networks_do_not_depend_on_the_actions_units(build):
    def outputs(low, high):
        torch.manual_seed(0)
        env = GymWrapper(TaskCycle(Echo(spaces.Box(low, high, (1,))), [0]))
        networks, seen, action = build(env), torch.ones(1, 3), torch.full((1, 1), 0.25 * low + 0.75 * high)
        step = TensorDict(observation=seen, action=action, task_latent=torch.ones(1, 5), batch_size=[1])
        if build is builders.build_option_critic:
            return (networks[1](step)["loc"] - low) / (high - low)
        if build is builders.build_sac:
            return networks[1](step)["state_action_value"]
        return networks[3].features(
            step.set("next", step.select("observation").set("reward", torch.ones(1, 1)))
        )

    torch.testing.assert_close(outputs(0, 5e7), outputs(-1, 1))


@pytest.mark.parametrize("bound", [1e30, np.finfo(np.float32).max, np.inf])
def test_bounds_that_mean_none_are_refused_by_sac_alone(bound):
    env = GymWrapper(
        Toy(spaces.Box(-1e30, 1e30, (1,)), spaces.Box(np.float32([-1, -bound]), np.float32([1, 1])))
    )
    with pytest.raises(ValueError, match="needs finite bounds"):
        builders.build_sac(env)
    actor, _ = builders.build_actor_critic(env)
    assert actor(env.observation_spec.zero())["action"].abs().max() < 10


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (builders.build_option_critic, {"n_options": 2, "annealing_num_steps": 5}),
        (builders.build_dqn, {"annealing_num_steps": 5, "dueling": True}),
        (builders.build_ensemble, {"n_members": 2, "prior_scale": 0.5}),
        (builders.build_gp_bounded, {"capacity": 8, "bound": "upper"}),
        (builders.build_actor_critic, {}),
        (builders.build_sac, {"latent_dim": 2}),
        (builders.build_pearl, {"latent_dim": 2}),
        (builders.build_varibad, {"latent_dim": 2}),
    ],
)
def test_numpy_settings_build_the_same_networks(build, settings):
    env, built = GymWrapper(Toy()), []
    as_numpy = {name: np.array(value)[()] for name, value in settings.items()}
    for hidden, given in (([4, 3], settings), (np.array([4, 3]), as_numpy), ((np.int32(4), 3), as_numpy)):
        torch.manual_seed(0)
        built.append(build(env, hidden=hidden, **given)[0])
        assert repr(built[-1]) == repr(built[0]) and weights(built[-1]).equal(weights(built[0]))


def test_numpy_settings_leave_a_checkpoint_that_loads(tmp_path):
    def run(whole, real):
        torch.manual_seed(0)
        sampler = data.PrioritizedSampler(whole(100), real(0.5), real(0.25), real(0.125))
        bounds = data.GPRewardBounds(RewardModel(3, 2), real(2), bound="upper")
        steps = Compose(data.BootstrapMask(whole(2), real(0.5)), data.NStep(whole(2), real(0.5)), bounds)
        buffer, loss = pipelines.replay(steps, sampler=sampler), pipelines.dqn(GymWrapper(Toy())).loss
        loss.make_value_estimator(gamma=0.5)
        buffer.extend(transitions((10,)))
        updater = TargetUpdate(loss, tau=real(0.5), interval=whole(1))
        learner = Learner(
            loss, torch.optim.SGD(loss.parameters(), 1), max_grad_norm=real(1), target_updater=updater
        )
        learner.update(buffer.sample())
        buffer.dumps(tmp_path)
        buffer.loads(tmp_path)
        return weights(loss)

    assert run(int, float).equal(run(np.int64, np.float32))


@pytest.mark.parametrize("build", [builders.build_dqn, recipes.DQN])
def test_a_vector_environment_with_false_steps_is_refused(build, monkeypatch):
    for mode in (AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP):
        vector = partial(gym.vector.SyncVectorEnv, autoreset_mode=mode)
        monkeypatch.setattr(GymEnv, "_async_env", staticmethod(vector))
        is_false = mode is AutoresetMode.NEXT_STEP
        with pytest.raises(ValueError, match="SerialEnv") if is_false else nullcontext():
            build(GymEnv("CartPole-v1", num_envs=2))
