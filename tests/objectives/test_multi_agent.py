"""Options and ensembles for a group of agents, on the example's environment."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from examples.multi_agent_torchrl import ACTION, DISTANCES, Homing, ensemble, main, options
from rl_plugins.data import BootstrapMask
from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import EnsembleDQNLoss, OptionCriticLoss

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def collected(actor):
    collector = Collector(Homing(4), actor, frames_per_batch=180, auto_register_policy_transforms=True)
    return next(iter(collector))


def test_each_agent_keeps_its_own_member_and_draws_its_own_bootstrap_mask():
    actor, _ = ensemble(Homing(4))
    batch = BootstrapMask(8, key=("agents", "bootstrap_mask")).inv(collected(actor))
    member, starts = batch["agents", "member"], batch["is_init"][:, 1:]
    changed = member[:, 1:] != member[:, :-1]
    assert changed.any() and not (changed & ~starts).any() and (member[..., 0] != member[..., 1]).any()
    loss = EnsembleDQNLoss(actor[0])
    loss.set_group("agents")
    loss(batch)
    assert batch["agents", "bootstrap_mask"].shape == (4, 45, 3, 8) and batch["td_error"].shape == (
        4,
        45,
        3,
        1,
    )


def test_each_agents_option_terms_are_those_of_its_own_trajectory():
    actor, _ = options(Homing(4))
    batch = collected(actor)
    running = ~batch["is_init"][:, 1:, 0]
    assert batch["agents", "previous_option"][:, 1:][running].equal(
        batch["agents", "option"][:, :-1][running]
    )
    together = OptionCriticLoss(actor.network, deliberation_cost=0.1, reduction="none")
    together.set_group("agents")
    network = OptionCriticNetwork(1, 2, 2, hidden=[32], in_key="position")
    network.load_state_dict(actor.network.state_dict())
    alone, terms = OptionCriticLoss(network, deliberation_cost=0.1, reduction="none"), together(batch)
    for agent in range(3):
        own = batch["agents"][..., agent].set("next", batch["next", "agents"][..., agent])
        for key, term in alone(own.set("is_init", batch["is_init"])).items():
            if key.startswith("loss"):
                assert_close(terms[key][..., agent], term)
    with pytest.raises(ValueError, match="out of time order"):
        together(batch[:, torch.randperm(45)])


def test_agent_shape_may_be_given_and_the_specs_stay_true():
    network, spec = options(env := Homing(4))[0].network, env.full_action_spec[ACTION]
    actor = OptionCriticActor(network, spec, action_key=ACTION, agent_shape=[3])
    assert collected(actor)["next", "agents"].shape == (4, 45, 3)
    check_env_specs(env.append_transform(actor.make_tensordict_primer()))


@pytest.mark.parametrize(("algorithm", "steps"), [("options", 6144), ("ensemble", 15_360)])
def test_the_agents_learn_the_way_home(algorithm, steps):
    assert main(steps, compile=False, algorithm=algorithm) == list(DISTANCES)
