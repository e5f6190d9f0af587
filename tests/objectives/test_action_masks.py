"""TorchRL's ``ActionMask`` with every discrete actor and loss."""

import math

import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import ActionMask, ExplorationType, GymWrapper, SerialEnv
from torchrl.modules import MaskedCategorical, MaskedOneHotCategorical, ProbabilisticActor, ValueOperator

from rl_plugins import modules, objectives
from rl_plugins.learner import Learner
from rl_plugins.modules.agents.values import GreedyAgent
from tests.support import Table, Toy, tabular_steps, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


class Picky(Toy):
    """Allows a random few of four actions, and none once it has terminated."""

    def __init__(self):
        entries = {"observation": spaces.Box(-1, 1, (3,)), "action_mask": spaces.Box(0, 1, (4,), bool)}
        super().__init__(spaces.Dict(entries), spaces.Discrete(4), length=4)

    def observe(self):
        self.seen = super().observe()
        self.seen["action_mask"][self.np_random.integers(4)] = True
        self.seen["action_mask"] &= self.t < self.length or self.episode % 2 == 1
        return self.seen

    def step(self, action):
        assert self.seen["action_mask"][action]
        return super().step(action)


def values(n_members=3, **settings):
    network = modules.EnsembleQNetwork(3, 4, n_members, hidden=[8], **settings)
    return TensorDictModule(network, ["observation"], ["action_value"])


def after(network, *rules):
    return TensorDictSequential(network, *rules), objectives.EnsembleDQNLoss(network, bootstrap=False)


def options(spec, loss_class):
    network = modules.OptionCriticNetwork(3, 4, 2, hidden=[8])
    return modules.OptionCriticActor(network, spec), loss_class(network)


def masked_actor(logits, one_hot=False):
    return ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        {"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedOneHotCategorical if one_hot else MaskedCategorical,
        return_log_prob=True,
    )


def actor_critic(spec, loss_class):
    actor = masked_actor(nn.Linear(3, 4), one_hot=spec.ndim > 0)
    if loss_class is not objectives.DiscreteSACLoss:
        return actor, loss_class(actor, ValueOperator(nn.Linear(3, 1)), entropy_coeff=100.0, reduction="sum")
    return actor, loss_class(actor, values(2), num_actions=4, num_qvalue_nets=None)


def greedy(spec):
    network = nn.Linear(3, 4)
    return modules.AgentModule(GreedyAgent(network, 0.5), spec), objectives.DQNLoss(network, double_dqn=True)


SETUPS = {
    "agent": greedy,
    "member": lambda spec: after(values(), modules.MemberPerEpisode(spec)),
    "vote": lambda spec: after(values(), modules.MajorityVote(spec), modules.ExponentialEGreedy(spec)),
    "bound": lambda spec: after(values(1, copies=3), modules.SelectBound("upper"), modules.MeanPlusStd(spec)),
    "safe": lambda spec: after(values(), modules.SafeAction(spec, modules.RewardModel(3, 4), -100.0)),
    "options": lambda spec: options(spec, objectives.OptionCriticLoss),
    "proximal": lambda spec: options(spec, objectives.ProximalOptionCriticLoss),
    "a2c": lambda spec: actor_critic(spec, objectives.A2CLoss),
    "ppo": lambda spec: actor_critic(spec, objectives.ClipPPOLoss),
    "sac": lambda spec: actor_critic(spec, objectives.DiscreteSACLoss),
}


@pytest.mark.parametrize(
    ("categorical", "mode"),
    [(True, ExplorationType.RANDOM), (False, ExplorationType.RANDOM), (True, ExplorationType.DETERMINISTIC)],
)
@pytest.mark.parametrize("name", SETUPS)
def test_no_action_is_illegal_and_final_or_padded_states_need_no_valid_one(name, categorical, mode):
    env = SerialEnv(2, lambda: GymWrapper(Picky(), categorical_action_encoding=categorical))
    actor, loss = SETUPS[name](env.action_spec_unbatched)
    settings = {"exploration_type": mode, "split_trajs": True, "auto_register_policy_transforms": True}
    batch = next(iter(Collector(env.append_transform(ActionMask()), actor, frames_per_batch=20, **settings)))
    assert not batch["collector", "mask"].all()
    traces = categorical and mode is ExplorationType.RANDOM
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 1e-4), compile=traces and "trace")
    for _ in range(2):
        learner.update(batch.clone())
    assert learner.n_graphs == traces
    if hasattr(loss, "diagnostics"):
        assert 0 <= round(loss.diagnostics(loss.add_advantages(batch))["kl"], 5) < 1


def test_exploration_is_uniform_over_the_valid_actions():
    spec = GymWrapper(Picky()).action_spec
    batch = transitions((6000,)).set("action", torch.eye(4, dtype=torch.long)[0].expand(6000, 4))
    batch["action_mask"] = torch.tensor([True, False, True, True]).expand(6000, 4)
    shares = modules.ExponentialEGreedy(spec, 0.6)(batch)["action"].float().mean(0)
    assert_close(shares, torch.tensor([0.6, 0, 0.2, 0.2]), atol=0.03, rtol=0)
    assert spec.mask is None


def masked_step():
    """From state 0 to state 1, where the last of three actions is forbidden, for a reward of 1."""
    batch = tabular_steps([0], [0], [1], [1], action_mask=[[True, False, True]])
    return batch.set(("next", "action_mask"), torch.tensor([[True, True, False]]))


@pytest.mark.parametrize("in_pearl", [False, True])
def test_dqns_target_keeps_to_the_next_mask_unasked(in_pearl):
    table, batch = Table(q=[[0, 0, 0], [2, 4, 100]]), masked_step()
    network = TensorDictModule(nn.Identity(), ["task_latent"], ["z"])
    network = TensorDictSequential(network, TensorDictModule(table, ["observation"], ["action_value"]))
    loss = objectives.DQNLoss(network if in_pearl else table).make_value_estimator(gamma=0.5)
    if in_pearl:
        loss, batch = objectives.PEARLLoss(loss, modules.GaussianContextEncoder(2)), batch.unsqueeze(0)
        batch.batch_size = [1]
        batch["context"] = torch.zeros(1, 3, 2)
    assert loss(batch)["loss"] == (1 + 0.5 * 4) ** 2


def test_discrete_sac_averages_over_the_valid_actions_and_aims_at_their_entropy():
    critics = TensorDictModule(Table(q=[[[0, 50, 6]], [[2, 4, 100]]]), ["observation"], ["action_value"])
    actor = masked_actor(Table(logits=[[0, 9, 0], [0, 0, 9]]))
    loss = objectives.DiscreteSACLoss(actor, critics, num_actions=3, num_qvalue_nets=None, loss_function="l1")
    output = loss.make_value_estimator(gamma=0.5)(batch := masked_step())
    assert output["loss_qvalue"].item() == pytest.approx(1 + 0.5 * (3 + math.log(2)))
    assert output["loss_actor"].item() == pytest.approx(-math.log(2) - 3)
    output["loss_alpha"].backward()
    assert loss.log_alpha.grad.item() == pytest.approx((1 - 0.98) * math.log(2), rel=1e-4)
    with pytest.raises(ValueError, match="no valid action"):
        loss(batch.set(("next", "action_mask"), torch.zeros(1, 3, dtype=torch.bool)))
