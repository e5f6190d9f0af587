"""Option-Critic's critic has ReLU by default, and weights that were trained with tanh keep it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rl_plugins.modules import OptionCriticNetwork
from rl_plugins.objectives import OptionCriticLoss


def network(activation=None):
    return OptionCriticNetwork(3, 2, hidden=[5, 5], activation=activation)


def test_the_default_is_relu_for_values_and_tanh_for_policies():
    default, x = network(), torch.randn(7, 3)
    for activation, output in ((nn.ReLU, 0), (nn.Tanh, 2)):
        (other := network(activation)).load_state_dict(default.state_dict(), strict=False)
        assert_close(default.module(x)[output], other.module(x)[output])


@pytest.mark.parametrize("holder", [lambda x: x, OptionCriticLoss], ids=["network", "loss"])
@pytest.mark.parametrize("activation", [nn.Tanh, None], ids=["without flags", "with flags"])
def test_loaded_weights_keep_their_activation_through_a_second_save(holder, activation):
    saved, first, second, x = network(activation), network(), network(), torch.randn(7, 3)
    (loaded := holder(first)).load_state_dict(holder(saved).state_dict())
    holder(second).load_state_dict(loaded.state_dict())
    assert_close(second.module(x), saved.module(x))


def test_loading_the_actor_alone_leaves_the_critic_as_it_is():
    default, x = network(), torch.randn(7, 3)
    before = default.module(x)[0]
    default.load_state_dict({k: v for k, v in network().state_dict().items() if "actor" in k}, strict=False)
    assert_close(default.module(x)[0], before)
