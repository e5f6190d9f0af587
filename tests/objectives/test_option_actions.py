"""Options with masked actions, and with actions of several parts."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl import data as specs
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import OptionCriticLoss, ProximalOptionCriticLoss
from tests.support import option_transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
SPECS = [
    (specs.Categorical(5), 5),
    (specs.OneHot(5), 5),
    (specs.MultiCategorical([2, 3]).expand(4, 2), np.array([2, 3])),
    (specs.MultiOneHot([2, 3]), (2, 3)),
]


def acted(spec, n_actions, n=64):
    """A network, and a batch on which it acted. The first choice of each part is always allowed."""
    network = OptionCriticNetwork(3, n_actions, 2, hidden=[8])
    network.module.actor[-1].weight.data.normal_()
    mask = (torch.rand(n, 5) < 0.5) | torch.tensor([True, False, True, False, False])
    batch = option_transitions((n,)).exclude("action").set("mask", mask)
    return network, OptionCriticActor(network, spec, action_mask_key="mask")(batch)


@pytest.mark.parametrize(("spec", "n_actions"), SPECS)
def test_terms_are_those_of_the_allowed_actions_alone(spec, n_actions):
    network, batch = acted(spec, n_actions)
    sizes, action = np.atleast_1d(n_actions).tolist(), batch["action"]
    if isinstance(spec, specs.OneHot):
        action = torch.stack([part.long().argmax(-1) for part in action.split(sizes, -1)], -1)
    log_prob, entropy = torch.zeros(2, 64)
    for i, step in enumerate(network(batch.clone())):
        logits, masks = step["action_logits"][step["option"]].split(sizes), step["mask"].split(sizes)
        for part, mask, choice in zip(logits, masks, action[i].reshape(-1), strict=True):
            assert mask[choice]
            allowed = Categorical(logits=part[mask])
            log_prob[i] += allowed.log_prob(mask[:choice].sum()).detach()
            entropy[i] += allowed.entropy().detach()
    assert_close(batch["action_log_prob"], log_prob)
    loss = OptionCriticLoss(network, action_mask_key="mask", entropy_coeff=10.0, reduction="none")
    output = loss(batch)
    assert_close(output["loss_entropy"], -10 * entropy)
    assert_close(output["loss_policy"].abs(), -log_prob * batch["td_error"][:, 0])
    (output["loss_entropy"] + output["loss_policy"]).sum().backward()
    assert network.module.actor[-1].weight.grad.isfinite().all()

    proximal = ProximalOptionCriticLoss(network, action_mask_key="mask")
    assert proximal(proximal.add_advantages(batch))["kl_approx"] < 1e-9
    batch["action_logits"] += 5 * ~batch["mask"].unsqueeze(-2)
    assert proximal.diagnostics(batch)["kl"] == pytest.approx(0, abs=1e-6)


def test_each_part_is_drawn_from_its_own_distribution():
    network = OptionCriticNetwork(1, [2, 3], 1, hidden=[])
    probabilities = torch.tensor([0.2, 0.8, 0.5, 0.1, 0.4])
    network.module.actor[-1].bias.data[1:] = probabilities.log()
    actor = OptionCriticActor(network, specs.MultiOneHot([2, 3]))
    state = TensorDict(observation=torch.zeros(1), previous_option=0, is_init=[True]).expand(10_000)
    assert_close(actor(state.clone())["action"].float().mean(0), probabilities, atol=0.02, rtol=0)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert actor(state[0].clone())["action"].tolist() == [0, 1, 1, 0, 0]


def test_padding_may_have_an_empty_mask_and_a_real_step_may_not():
    network, batch = acted(*SPECS[2], n=6)
    loss = OptionCriticLoss(network, action_mask_key="mask")
    batch["mask"][5, :2] = False
    with pytest.raises(ValueError, match="no valid action"):
        loss(batch)
    with pytest.raises(ValueError, match="no valid action"):
        OptionCriticActor(network, SPECS[2][0], action_mask_key="mask")(batch.clone())
    assert_close(dict(loss(batch[:5])), dict(loss(batch.set(("collector", "mask"), torch.arange(6) < 5))))


def test_a_mismatch_is_named():
    network, batch = acted(*SPECS[2])
    with pytest.raises(ValueError, match="'mask' forbids"):
        OptionCriticLoss(network, action_mask_key="mask")(batch.set("action", torch.ones(64, 2).long()))
    with pytest.raises(ValueError, match=r"built for action sizes \(2, 3\)"):
        OptionCriticLoss(network, action_sizes=(3, 2))
    with pytest.raises(ValueError, match="one part"):
        OptionCriticActor(network, specs.Categorical(5))
    heads = TensorDictModule(lambda x: network.module(x), network.in_keys, network.out_keys)
    heads.weight = torch.nn.Parameter(torch.zeros(()))
    with pytest.raises(ValueError, match="add up"):
        OptionCriticLoss(heads, action_sizes=(2, 2))(batch)
    with pytest.raises(ValueError, match="Give the loss action_sizes"):
        OptionCriticLoss(heads)(acted(*SPECS[3])[1])
    with pytest.raises(ValueError, match="positive integers"):
        OptionCriticNetwork(3, [2, 0])
    gaussian = OptionCriticNetwork(3, 2, 2, continuous=True)
    with pytest.raises(ValueError, match="discrete"):
        OptionCriticLoss(gaussian, action_mask_key="mask")(batch)
    with pytest.raises(ValueError, match="discrete"):
        OptionCriticActor(gaussian, specs.Unbounded(2), action_mask_key="mask")
