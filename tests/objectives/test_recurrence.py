"""TorchRL's recurrent modules inside each actor and loss, against step-by-step recomputation."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymWrapper, SerialEnv
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    ValueOperator,
)

from rl_plugins import modules, objectives
from rl_plugins.data import NStep
from rl_plugins.learner import Learner
from tests.meta_support import discrete_sac_networks, sac_networks
from tests.support import Cue, Toy

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def recurrent(kind, **settings):
    return kind(input_size=3, hidden_size=3, in_key="observation", out_key="embedding", **settings)


def on_embedding(network):
    """``network``, reading ``embedding`` in place of ``observation``."""
    for part in network.modules():
        if isinstance(part, TensorDictModule):
            part.in_keys = ["embedding" if key == "observation" else key for key in part.in_keys]
    return network


def behind(memory, network):
    """``network`` on ``embedding``, which ``memory`` writes unless it is None."""
    first = [] if memory is None else [memory]
    if isinstance(network, ProbabilisticActor):
        body, head = TensorDictSequential(*first, on_embedding(network[0])), network[-1]
        return ProbabilisticActor(
            body, head.in_keys, distribution_class=head.distribution_class, return_log_prob=True
        )
    return TensorDictSequential(*first, on_embedding(network))


def q_values(network):
    return (TensorDictModule(network, ["observation"], ["action_value"]),)


def option_heads():
    network = modules.OptionCriticNetwork(3, 2, 2, hidden=[8])
    network.module.log_gain.data.fill_(0.4)  # values near 1
    return (network,)


def actor_and_critic():
    logits = TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    return actor, ValueOperator(nn.Linear(3, 1))


def as_it_is(network, spec):
    return network


CASES = {
    "OptionCriticLoss": ({}, option_heads, modules.OptionCriticActor),
    "ProximalOptionCriticLoss": ({}, option_heads, modules.OptionCriticActor),
    "DQNLoss": (
        {"double_dqn": True},
        lambda: q_values(nn.Linear(3, 2)),
        lambda network, spec: modules.FreshNoise(QValueActor(network, spec=spec)),
    ),
    "EnsembleDQNLoss": (
        {"bootstrap": False},
        lambda: q_values(modules.EnsembleQNetwork(3, 2, 2, hidden=[8])),
        lambda network, spec: TensorDictSequential(network, modules.MemberPerEpisode(spec)),
    ),
    "A2CLoss": ({}, actor_and_critic, as_it_is),
    "ClipPPOLoss": ({}, actor_and_critic, as_it_is),
    "DiscreteSACLoss": ({"num_actions": 2, "num_qvalue_nets": None}, discrete_sac_networks, as_it_is),
    "SACLoss": ({"target_entropy": -2.0, "num_qvalue_nets": None}, sac_networks, as_it_is),
}


def collected(name, kind=GRUModule, **settings):
    """The memory, what builds the loss from it, and a second batch, which starts in mid-episode."""
    arguments, heads, make_actor = CASES[name]
    memory, heads = recurrent(kind, **settings), heads()
    space = spaces.Box(-1, 1, (2,)) if name == "SACLoss" else None
    env = SerialEnv(2, [lambda n=n: GymWrapper(Toy(action_space=space, length=n)) for n in (3, 5)])
    actor = make_actor(behind(memory, heads[0]), env.action_spec_unbatched)
    steps = iter(Collector(env, actor, frames_per_batch=14, auto_register_policy_transforms=True))
    next(steps)

    def make_loss(memory):
        return getattr(objectives, name)(*(behind(memory, head) for head in heads), **arguments)

    return memory, make_loss, next(steps)


def recomputed(memory, batch):
    """``batch`` with the embeddings of PyTorch's own cell, and the hidden state before each step."""
    cell, keys = next(memory.children()), memory.in_keys[1:-1]
    present, following, before = [], [], []
    for row in batch:
        state = tuple(row[key][0] for key in keys)
        for step in row:
            state = tuple(part * ~step["is_init"] for part in state)
            before.append(state[0])
            embedding, state = cell(step["observation"][None], state if len(keys) > 1 else state[0])
            present.append(embedding)
            following.append(cell(step["next", "observation"][None], state)[0].detach())
            state = state if len(keys) > 1 else (state,)
    present, following = (torch.cat(each).view(*batch.shape, 3) for each in (present, following))
    batch = batch.clone().set("embedding", present).set(("next", "embedding"), following)
    return batch, torch.stack(before).view_as(batch[keys[0]])


def critic_term(loss, batch):
    torch.manual_seed(0)
    output = loss(batch)
    return output, next(output[key] for key in ("loss", "loss_critic", "loss_qvalue") if key in output)


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("name", CASES)
def test_acting_terms_and_gradients_equal_a_step_by_step_recomputation(name, kind):
    memory, make_loss, batch = collected(name, kind)
    stored = batch[memory.in_keys[1]]
    assert stored[:, 0].any()
    assert_close(stored, recomputed(memory, batch)[1])
    for weight in memory.parameters():  # so the stored states are stale, as after an update
        weight.data += 0.5 * torch.randn_like(weight)
    loss, memoryless = make_loss(memory), make_loss(None)
    embedded, batch = recomputed(memory, batch)[0], batch.exclude("embedding")
    (found, term), (expected, plain_term) = critic_term(loss, batch), critic_term(memoryless, embedded)
    assert_close((dict(found), batch["td_error"]), (dict(expected), embedded["td_error"]))
    assert_close(*(torch.autograd.grad(each, list(memory.parameters())) for each in (term, plain_term)))
    assert_close(dict(critic_term(loss, batch.reshape(-1))[0]), dict(expected))
    if hasattr(loss, "add_advantages"):
        assert_close(
            loss.add_advantages(batch)["advantage"], memoryless.add_advantages(embedded)["advantage"]
        )
        assert loss.diagnostics(batch) == pytest.approx(memoryless.diagnostics(embedded), abs=1e-5)
    with pytest.raises(ValueError, match="out of time order"):
        loss(batch.flip(-1))


def errors(loss, batch):
    loss(batch)
    return batch["td_error"]


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_the_looping_backend_traces_as_one_graph(kind):
    memory, make_loss, batch = collected(
        "OptionCriticLoss", kind, recurrent_backend="scan", recurrent_recompute="full"
    )
    loss = make_loss(memory)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile="trace")
    for rows in ([0, 0], [0, 0], [1, 0]):  # the last has its episode ends elsewhere
        found = learner.update(batch[rows]).priority
    assert learner.n_graphs == 1
    assert_close(found, errors(make_loss(None), recomputed(memory, batch)[0][rows]))


def test_a_module_that_compiles_itself_still_runs_after_a_failed_trace():
    memory, make_loss, batch = collected("OptionCriticLoss", GRUModule, recurrent_backend="scan")
    loss = make_loss(memory)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile="trace")
    with pytest.warns(UserWarning, match="Running updates eagerly"):
        first, *others = (learner.update(batch.clone()).loss for _ in range(3))
    assert others == [first] * 2


def test_a_value_head_shares_the_actors_memory():
    memory, make_loss, batch = collected("A2CLoss", LSTMModule)
    both = make_loss(memory)
    head = objectives.A2CLoss(both.actor_network, both.critic_network[-1])
    assert_close(errors(head, batch), errors(make_loss(None), recomputed(memory, batch)[0]))


def test_the_target_remembers_with_its_own_weights():
    memory, make_loss, batch = collected("EnsembleDQNLoss", LSTMModule)
    loss, old = make_loss(memory), deepcopy(memory)
    for weight in memory.parameters():
        weight.data += torch.randn_like(weight)
    embedded = recomputed(memory, batch)[0].set("next", recomputed(old, batch)[0]["next"])
    assert_close(errors(loss, batch), errors(make_loss(None), embedded))


def test_slices_single_steps_and_n_step_transitions_start_from_their_stored_states():
    memory, make_loss, batch = collected("DQNLoss")
    loss, memoryless, embedded = make_loss(memory), make_loss(None), recomputed(memory, batch)[0].detach()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(14), sampler=SliceSampler(slice_len=2))
    buffer.extend(embedded.reshape(-1))
    for sample in (buffer.sample(12), embedded.flip(-1).reshape(-1, 1), NStep(3, 0.99).inv(embedded)):
        assert_close(errors(loss, sample.clone()), errors(memoryless, sample))
    with pytest.raises(ValueError, match="time as the last dimension"):
        loss(batch.transpose(0, 1))


def test_pearls_transitions_start_from_their_stored_states():
    memory, _, batch = collected("DQNLoss")
    head = TensorDictModule(
        modules.StackedCritics(5, 2, hidden=[]), ["embedding", "task_latent"], ["action_value"]
    )
    encoder = modules.DeterministicContextEncoder(6, 2, [])
    tasks = recomputed(memory, batch)[0].detach().flip(-1)
    tasks.names, tasks.batch_size = None, [2]
    found = [
        errors(objectives.PEARLLoss(inner, encoder), tasks.clone().set("context", tasks))
        for inner in (objectives.EnsembleDQNLoss(behind(x, head), bootstrap=False) for x in (memory, None))
    ]
    assert_close(*found)


def test_sacs_copied_critics_may_have_a_memory_of_their_own_but_not_of_the_action():
    actor, critic = sac_networks(stacked=False)
    batch = collected("SACLoss")[2].exclude("recurrent_state", ("next", "recurrent_state"))
    sac = partial(objectives.SACLoss, actor, target_entropy=-2.0)
    loss = sac(behind(recurrent(GRUModule), critic))
    loss(batch)["loss_qvalue"].backward()
    assert all(
        weight.grad.flatten(1).any(-1).all() for weight in loss.qvalue_network_params.values(True, True)
    )
    joined = TensorDictModule(lambda x, a: x + a[..., :1], ["observation", "action"], ["observation"])
    with pytest.raises(ValueError, match="reads the action"):
        sac(TensorDictSequential(joined, recurrent(GRUModule), critic))


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_options_learn_what_only_a_memory_can(kind):
    def make_env():
        return GymWrapper(gym.vector.SyncVectorEnv([Cue] * 16, autoreset_mode="SameStep"))

    env = make_env()
    network = TensorDictSequential(
        kind(2, 8, in_key="observation", out_key="memory"),
        modules.OptionCriticNetwork(8, 2, 2, hidden=[8], in_key="memory"),
    )
    actor, loss = (
        modules.OptionCriticActor(network, env.action_spec),
        objectives.OptionCriticLoss(network, delay_value=False),
    )
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.03))
    collector = Collector(
        env, actor, frames_per_batch=96, total_frames=96 * 40, auto_register_policy_transforms=True
    )
    for batch in collector:
        learner.update(batch)
    assert batch["next", "reward"][batch["next", "done"]].mean() > 0.9
