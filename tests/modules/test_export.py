"""Actors pass ``torch.export`` with a dynamic batch, and agents pass ONNX too."""

import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import data as specs
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import GRUModule, QValueActor

from rl_plugins import modules
from rl_plugins.modules.agents.belief import PosteriorSamplingAgent
from rl_plugins.modules.agents.options import OptionAgent
from rl_plugins.modules.agents.values import EnsembleAgent, GreedyAgent, NoisyAgent
from rl_plugins.modules.options.option_critic import OptionCriticHeads


def inputs(n):
    return {
        "observation": torch.randn(n, 3),
        "action_mask": (torch.rand(n, 5) < 0.5) | torch.tensor([True, False, True, False, False]),
        "is_init": torch.rand(n, 1) < 0.5,
        "previous_option": torch.randint(2, (n,)),
        "member": torch.randint(3, (n,)),
        "recurrent_state": torch.randn(n, 1, 3),
        "trial_episode": torch.randint(2, (n, 1)),
        "task_belief": torch.rand(n, 4),
        "task_latent": torch.randn(n, 2),
    }


def ensemble(**settings):
    return modules.EnsembleQNetwork(3, 5, 3, hidden=[4], **settings)


def after(network, *rules):
    return TensorDictSequential(TensorDictModule(network, ["observation"], ["action_value"]), *rules)


def options(spec, n_actions, *first, **settings):
    network = modules.OptionCriticNetwork(3, n_actions, 2, hidden=[4], **settings)
    mask = None if settings else "action_mask"
    return modules.OptionCriticActor(TensorDictSequential(*first, network), spec, action_mask_key=mask)


def rewards():
    model = modules.RewardModel(3, 5, capacity=16, fit_interval=None)
    model.gp.observe(torch.randn(9, 8), torch.randn(9))
    return model


MASKED = {"action_mask_key": "action_mask"}
ACTORS = {
    "options": lambda: options(specs.MultiOneHot([2, 3]), [2, 3]),
    "recurrent options": lambda: options(
        specs.Bounded(-1, 1, (2,)),
        2,
        GRUModule(3, 3, in_key="observation", out_key="observation"),
        continuous=True,
    ),
    "member": lambda: after(ensemble(dueling=True), modules.MemberPerEpisode(specs.OneHot(5), **MASKED)),
    "bound": lambda: after(
        ensemble(copies=3), modules.SelectBound(), modules.MeanPlusStd(specs.Categorical(5), 1.0, **MASKED)
    ),
    "noisy": lambda: TensorDictSequential(
        modules.FreshNoise(
            QValueActor(modules.q_network(3, 5, noisy=True), action_space="one_hot", **MASKED)
        ),
        modules.ExponentialEGreedy(specs.OneHot(5), **MASKED),
    ),
    "safe": lambda: after(
        ensemble(copies=3), modules.SafeAction(specs.Categorical(5), rewards(), 0.0, **MASKED)
    ),
    "latent": lambda: modules.TaskLatent(modules.GaussianContextEncoder(5, 2, [4]), sample=False),
}


class Batched(nn.Module):
    """As in the docs."""

    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, *tensors):
        data = TensorDict(dict(zip(self.actor.in_keys, tensors, strict=True)), tensors[0].shape[:1])
        return self.actor(data).select(*self.actor.out_keys).flatten_keys().to_dict()


@pytest.mark.parametrize("name", ACTORS)
def test_an_actor_exports_with_a_dynamic_batch(name):
    module, batch = Batched(ACTORS[name]()), torch.export.Dim("batch")
    example, *others = (tuple(map(inputs(n).get, module.actor.in_keys)) for n in (4, 1, 3, 16))
    if name.startswith("recurrent"):  # TorchRL's recurrent modules fix the batch size
        batch, others = None, [tuple(map(inputs(4).get, module.actor.in_keys))]
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        program = torch.export.export(module, example, dynamic_shapes=(tuple({0: batch} for _ in example),))
        for tensors in others:
            assert_close(program.module()(*tensors), module(*tensors))


class Steps(nn.Module):
    """Every agent's deterministic ``act`` and then ``observe``, in one graph because each export is slow."""

    def __init__(self):
        super().__init__()
        heads = [OptionCriticHeads(3, [2, 3], 2, []), OptionCriticHeads(3, 2, 2, [], continuous=True)]
        kinds = (
            modules.GaussianContextEncoder,
            modules.DeterministicContextEncoder,
            modules.RecurrentContextEncoder,
        )
        encoders = [kind(9, 2, [4], features=modules.ContextFeatures(True, n_actions=2)) for kind in kinds]
        members, noisy = ensemble(copies=3, prior_scale=0), modules.q_network(3, 5, [], noisy=True)
        self.networks = nn.ModuleList([*heads, *encoders, members, noisy])
        self.agents = [
            OptionAgent(heads[0], torch.tensor(0.5), True, (2, 3)),
            OptionAgent(heads[1], torch.tensor(0.5)),
            EnsembleAgent(members, True, "vote"),
            EnsembleAgent(members, False, "mean", 1.0, "upper"),
            NoisyAgent(GreedyAgent(noisy, 0.5), noisy),
            *(
                PosteriorSamplingAgent(encoder, lambda observation, z, *_: z.argmax(-1))
                for encoder in encoders
            ),
        ]

    def forward(self, observation, is_first, mask):
        found, n = [], observation.shape[0]
        for i, agent in enumerate(self.agents):
            state = agent.initial_state(n)
            if agent.observes:
                following = {"observation": observation.square(), "reward": observation[:, :1]}
                step = TensorDict(
                    observation=observation, action=is_first.long(), next=following, batch_size=[n]
                )
                state = agent.observe(state, step)
            action, state, _ = agent.act(observation, state, is_first, True, None if i == 1 else mask)
            found += [action, *state]
        return found


def test_agents_run_under_onnx():
    def arguments(n):
        given = inputs(n)
        return given["observation"], given["is_init"][:, 0], given["action_mask"]

    module, shapes = Steps().eval(), [{0: torch.export.Dim("batch")}] * 3
    program = torch.export.export(module, arguments(4), dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession(
        torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    )
    for tensors in map(arguments, (1, 16)):
        feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), tensors, strict=True)}
        assert_close([torch.from_numpy(x) for x in session.run(None, feed)], module(*tensors))
