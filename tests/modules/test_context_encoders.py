from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.envs import TaskCycle
from rl_plugins.functional import (
    gated_recurrence,
    gaussian_factor_sums,
    gaussian_product,
    kl_to_standard_normal,
)
from rl_plugins.modules import (
    ContextFeatures,
    DeterministicContextEncoder,
    GaussianContextEncoder,
    RecurrentContextEncoder,
    TaskLatent,
)
from tests.meta_support import Echo

KINDS = [GaussianContextEncoder, DeterministicContextEncoder, RecurrentContextEncoder]
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
MASKS = st.lists(st.booleans(), min_size=1, max_size=9).map(torch.tensor)


def test_worked_product_and_kl():
    sums = gaussian_factor_sums(
        torch.tensor([[0.0], [2.0]]), torch.ones(2, 1), torch.ones(2, dtype=torch.bool)
    )
    mean, variance = gaussian_product(*sums)
    assert (mean.item(), variance.item()) == (1, 0.5)
    assert kl_to_standard_normal(mean, variance).item() == pytest.approx(0.597, abs=5e-4)


def test_a_sharper_factor_weighs_more():
    factors = torch.tensor([[0.0], [5.0]]), torch.tensor([[4.0], [1.0]]), torch.ones(2, dtype=torch.bool)
    assert_close(
        gaussian_product(*gaussian_factor_sums(*factors)), (torch.tensor([4.0]), torch.tensor([0.8]))
    )


@given(mask=MASKS)
def test_the_recurrence_equals_its_loop(mask):
    hidden, logits, candidates = torch.randn(3), 3 * torch.randn(len(mask), 3), torch.randn(len(mask), 3)
    expected = hidden
    for gate, candidate in zip(logits[mask].sigmoid(), candidates[mask], strict=True):
        expected = (1 - gate) * expected + gate * candidate
    assert_close(gated_recurrence(hidden, logits, candidates, mask), expected)


@EVERY_KIND
def test_no_context_gives_the_prior(kind):
    encoder = kind(4, 3, [8])
    prior = torch.zeros(2, 3), torch.full((2, 3), float(encoder.has_bottleneck))
    assert_close(encoder(torch.zeros(2, 0, 4)), prior)
    assert_close(encoder(torch.randn(2, 5, 4), torch.zeros(2, 5, dtype=torch.bool)), prior)
    assert_close(encoder.posterior(encoder.prior_belief(2)), prior)


@EVERY_KIND
@given(mask=MASKS, split=st.integers(0, 9))
def test_padding_changes_nothing_and_a_belief_grows_in_parts(kind, mask, split):
    encoder, context = kind(4, 3, [8]), torch.randn(len(mask), 4)
    expected = encoder(context[mask])
    context[~mask] = torch.nan
    belief = encoder.update(None, context[:split], mask[:split])
    assert_close(encoder.posterior(encoder.update(belief, context[split:], mask[split:])), expected)


@EVERY_KIND
def test_only_the_recurrent_encoder_depends_on_order_and_tasks_do_not_mix(kind):
    encoder, context = kind(4, 3, [8]), torch.randn(2, 30, 4)
    mean = encoder(context)[0]
    assert torch.allclose(encoder(context.flip(1))[0], mean, atol=1e-5) == (
        kind is not RecurrentContextEncoder
    )
    assert_close(encoder(context[1])[0], mean[1])


def test_the_deterministic_latent_is_the_mean_embedding_and_the_gaussian_one_is_drawn():
    encoder, context = DeterministicContextEncoder(4, 3, [8]), torch.randn(5, 4)
    assert_close(encoder.sample(*encoder(context)), encoder.network(context).mean(0))
    draws = GaussianContextEncoder(4).sample(torch.full((20_000,), 2.0), torch.full((20_000,), 9.0))
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((2, 3), abs=0.1)


def test_features():
    following = {"observation": [[4.0, 1.0]], "reward": [[9.0]]}
    steps = TensorDict(observation=[[1.0, 2.0]], action=[2], next=following, batch_size=[1])
    assert ContextFeatures(True, n_actions=3)(steps).tolist() == [[1, 2, 0, 0, 1, 9, 3, -1]]
    with pytest.raises(ValueError, match="n_actions"):
        ContextFeatures()(steps)


@EVERY_KIND
def test_bad_shapes_are_named(kind):
    with pytest.raises(ValueError, match=r"shape \(2, 5, 3\).*4\]"):
        kind(4)(torch.zeros(2, 5, 3))
    with pytest.raises(ValueError, match="mask"):
        kind(4)(torch.zeros(2, 5, 4), torch.ones(5))


def cycling_env(start):
    return GymWrapper(TaskCycle(Echo(length=lambda task: 2 + task), [0, 1, 2], n_episodes=4, start=start))


@pytest.mark.parametrize("batched", [False, True])
def test_a_collector_adapts_within_a_trial_and_forgets_between_trials(batched):
    """Against a loop that recomputes each episode's z from the trial's earlier context."""
    env = SerialEnv(2, [partial(cycling_env, start) for start in (0, 1)]) if batched else cycling_env(0)
    encoder = GaussianContextEncoder(8, 2, [8], features=ContextFeatures(next_observation=True))
    policy = TensorDictSequential(
        TaskLatent(encoder, prior_episodes=2, context_episodes=3, sample=False),
        TensorDictModule(lambda z: z[..., :1].tanh(), ["task_latent"], ["action"]),
    )
    size = 10 * (1 + batched)
    collector = Collector(
        env, policy, frames_per_batch=size, total_frames=5 * size, auto_register_policy_transforms=True
    )
    frames = torch.cat(list(collector), -1)
    assert list(policy[0].make_tensordict_primer().parameters()) == []
    for steps in frames.reshape(-1, 50):
        assert set(steps["task"].flatten().tolist()) == {0, 1, 2}
        context = []
        for step in steps:
            episode = step["trial_episode"].item()
            assert step["task"] == step["observation"][0] and step["is_context"] == (episode < 3)
            if step["is_init"]:
                context = context if episode else []
                expected = encoder(torch.stack(context))[0] if episode >= 2 else torch.zeros(2)
            assert_close(step["task_latent"], expected, atol=1e-4, rtol=1e-4)
            context += [step] * (episode < 3)

    buffer = TaskReplayBuffer(3)
    buffer.extend(frames)
    batch = buffer.sample_from([2, 0], 50, 50)
    assert batch["next", "reward"].flatten(1).unique(dim=1).tolist() == [[2], [0]]
    assert (batch["trial_episode"].max(), batch["context", "trial_episode"].max()) == (3, 2)


def test_a_missing_wrapper_is_named():
    with pytest.raises(KeyError, match="TaskCycle"):
        TaskLatent(GaussianContextEncoder(4))(TensorDict())
