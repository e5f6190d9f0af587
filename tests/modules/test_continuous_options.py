import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close
from torchrl.data import Binary, Bounded, Categorical
from torchrl.envs import ExplorationType, GymWrapper, SerialEnv, set_exploration_type

from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import ProximalOptionCriticLoss
from tests.modules.test_acting import collect
from tests.support import Toy


def test_the_environment_gets_a_clipped_action_and_the_loss_scores_the_draw():
    env = SerialEnv(2, lambda: GymWrapper(Toy(action_space=spaces.Box(-0.5, 1, (2,)))))
    network = OptionCriticNetwork(3, 2, 2, continuous=True)
    actor = OptionCriticActor(network, env.action_spec)
    data = collect(env, actor)
    assert torch.equal(data["action"], data["unclipped_action"].clamp(-0.5, 1))
    assert data["unclipped_action"].std().item() == pytest.approx(1, abs=0.15)
    assert ProximalOptionCriticLoss(network)(data)["kl_approx"] < 1e-9
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        one = actor(data[0, 0].clone())
    assert_close(one["action"], network(one)["loc"][one["option"]])


@pytest.mark.parametrize("state_dependent", [False, True])
def test_sigma_starts_where_asked_and_depends_on_the_state_only_if_asked(state_dependent):
    network = OptionCriticNetwork(
        3, 2, 2, continuous=True, log_std_init=-1, state_dependent_std=state_dependent
    )
    log_std = network.module(torch.randn(5, 3))[-1].log()
    assert_close(log_std, -torch.ones(5, 2, 2), atol=0.05, rtol=0)
    assert (log_std[0] != log_std[1]).any() == state_dependent


def test_a_mismatch_is_named():
    discrete, continuous = (OptionCriticNetwork(3, 2, continuous=flag) for flag in (False, True))
    with pytest.raises(TypeError, match="continuous=True"):
        OptionCriticActor(discrete, Bounded(-1, 1, (2,)))
    with pytest.raises(TypeError, match="continuous=False"):
        OptionCriticActor(continuous, Categorical(2))
    with pytest.raises(TypeError, match="got Binary"):
        OptionCriticActor(discrete, Binary(2))
    with pytest.raises(ValueError, match="same action bounds"):
        OptionCriticActor(continuous, Bounded(0, torch.tensor([[1.0, 1.0], [1.0, 2.0]])))
    with pytest.raises(ValueError, match="need continuous"):
        OptionCriticNetwork(3, 2, state_dependent_std=True)
