"""Shapes, masks and episode boundaries, against slow and obvious loops."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives import ValueEstimators

from rl_plugins.data.transitions import Sampling
from rl_plugins.functional import masked_argmax
from rl_plugins.functional.task_inference import gaussian_factor_sums, gaussian_product
from rl_plugins.modules import EnsembleQNetwork, OptionCriticNetwork
from rl_plugins.objectives import EnsembleDQNLoss, OptionCriticLoss
from rl_plugins.sb3.common.buffers.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.common.env.spaces import (
    original_action,
    tidy_action_space,
    tidy_observation,
    tidy_observation_space,
)
from tests.support import ensemble_transitions, option_transitions, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
seeds = st.integers(0, 1000)
shapes = st.sampled_from([(1,), (3,), (1, 1), (2, 3), (2, 1, 2)])


@given(seed=seeds, shape=shapes, heads=st.integers(1, 3), n=st.integers(1, 4), double=st.booleans())
def test_the_ensemble_loss_under_every_mask(seed, shape, heads, n, double):
    torch.manual_seed(seed)
    network, target = (EnsembleQNetwork(3, n, heads, hidden=[4]) for _ in range(2))
    online = snapshot(network)
    network.load_state_dict(target.state_dict())
    loss = EnsembleDQNLoss(network, double_dqn=double, action_mask_key="allowed")
    loss.make_value_estimator(gamma=0.9)
    network.load_state_dict({**online, **{k: x for k, x in target.state_dict().items() if "prior" in k}})
    batch = ensemble_transitions(shape, heads).set("action", torch.randint(n, shape))
    batch["next", "allowed"] = (torch.rand(*shape, n) < 0.5) | (torch.arange(n) == seed % n)
    batch["collector", "mask"] = torch.rand(shape) < 0.7
    batch["priority_weight"] = torch.rand(shape)

    terms = []
    for step in batch.reshape(-1):
        if not step["collector", "mask"]:
            continue
        following, term = step["next"], 0.0
        rated = target(following["observation"]).tolist()
        chooser = network(following["observation"]).tolist() if double else rated
        for head in range(heads):
            best = max((a for a in range(n) if following["allowed"][a]), key=chooser[head].__getitem__)
            goal = following["reward"].item() + (0 if following["terminated"] else 0.9 * rated[head][best])
            if step["bootstrap_mask"][head]:
                term += (network(step["observation"])[head, step["action"]].item() - goal) ** 2
        terms.append(step["priority_weight"].item() * term)
    assert loss(batch)["loss"].item() == pytest.approx(sum(terms) / max(len(terms), 1), rel=1e-4, abs=1e-6)


@given(seed=seeds, n_envs=st.integers(1, 3), length=st.integers(1, 6), lmbda=st.sampled_from([0.0, 0.5, 1.0]))
def test_option_returns_across_episode_ends_and_padding(seed, n_envs, length, lmbda):
    torch.manual_seed(seed)
    network = OptionCriticNetwork(3, 2, 2, hidden=[4])
    loss = OptionCriticLoss(network, deliberation_cost=0.25, delay_value=False)
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.9, lmbda=lmbda)
    batch = option_transitions((n_envs, length))
    lengths = torch.randint(1, length + 1, (n_envs, 1))
    batch["collector", "mask"] = torch.arange(length) < lengths

    expected = torch.zeros(n_envs, length, 1)
    for env in range(n_envs):
        later = None
        for t in reversed(range(lengths[env])):
            step = batch[env, t].clone()
            option, arrival = step["option"], network(step["next"])
            values, beta = arrival["option_value"], arrival["termination"][option]
            future = (1 - beta) * values[option] + beta * values.max()
            if later is not None and not step["next", "done"] and not batch["is_init"][env, t + 1]:
                future = (1 - lmbda) * future + lmbda * later
            paid = step["next", "reward"] - (0.25 if step["option_switched"] and not step["is_init"] else 0)
            later = paid + (0 if step["next", "terminated"] else 0.9 * future)
            expected[env, t] = (later - network(step)["option_value"][option]).abs().detach()
    loss(batch)
    torch.testing.assert_close(batch["td_error"], expected)


@given(
    seed=seeds,
    n_envs=st.integers(1, 3),
    rows=st.integers(1, 6),
    added=st.integers(1, 14),
    n_steps=st.integers(1, 4),
    prioritized=st.booleans(),
)
def test_sb3s_n_step_samples_across_episode_ends_and_wrap_around(
    seed, n_envs, rows, added, n_steps, prioritized
):
    random = np.random.default_rng(seed)
    buffer = IndexedReplayBuffer(rows * n_envs, spaces.Box(0, 99, (2,)), spaces.Discrete(2), "cpu", n_envs)
    buffer.configure(Sampling(n_steps, 0.5, (0.6, 1e-6) if prioritized else None))
    rewards = random.normal(size=(added, n_envs))
    ends = random.choice(["", "", "terminated", "truncated"], (added, n_envs))
    for t in range(added):
        seen = np.array([[t, env] for env in range(n_envs)], np.float32)
        infos = [{"TimeLimit.truncated": end == "truncated"} for end in ends[t]]
        buffer.add(seen, seen + 0.5, np.zeros(n_envs), rewards[t], ends[t] != "", infos)

    samples = buffer.sample(20)
    for i, (first, env) in enumerate(samples.observations.int().tolist()):
        assert first >= added - rows
        total = 0.0
        for last in range(first, min(first + n_steps, added)):
            total += 0.5 ** (last - first) * rewards[last, env]
            if ends[last, env]:
                break
        assert samples.rewards[i].item() == pytest.approx(total, abs=1e-5)
        assert samples.next_observations[i].tolist() == [last + 0.5, env + 0.5]
        assert samples.dones[i].item() == (ends[last, env] == "terminated")
        assert n_steps == 1 or samples.discounts[i].item() == 0.5 ** (last - first + 1)


@given(seed=seeds, shape=shapes, n=st.integers(1, 4))
def test_the_product_of_a_padded_contexts_gaussians(seed, shape, n):
    torch.manual_seed(seed)
    mean, variance, mask = (
        torch.randn(*shape, n, 1),
        0.1 + torch.rand(*shape, n, 1),
        torch.rand(*shape, n) < 0.7,
    )
    found = torch.cat(gaussian_product(*gaussian_factor_sums(mean, variance, mask)), -1)
    for task in np.ndindex(shape):
        factors = [(mean[task][i].item(), variance[task][i].item()) for i in range(n) if mask[task][i]]
        m, v = factors[0] if factors else (0, 1)
        for other_m, other_v in factors[1:]:
            m, v = (m * other_v + other_m * v) / (v + other_v), v * other_v / (v + other_v)
        assert found[task].tolist() == pytest.approx([m, v], abs=1e-5)


@given(seed=seeds, shape=shapes, n=st.integers(1, 4))
def test_the_best_valid_action(seed, shape, n):
    torch.manual_seed(seed)
    scores, mask = torch.randn(*shape, n), (torch.rand(*shape, n) < 0.5) | (torch.arange(n) == seed % n)
    found = masked_argmax(scores, mask)
    for state in np.ndindex(shape):
        assert found[state] == max((a for a in range(n) if mask[state][a]), key=scores[state].__getitem__)


starts = st.integers(-3, 3)
array_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=starts),
    st.builds(
        lambda x, start: spaces.MultiDiscrete(np.full(x, 3), start=np.full(x, start)),
        shapes,
        starts,
    ),
    st.builds(spaces.MultiBinary, shapes),
    st.builds(
        lambda x, high, dtype: spaces.Box(0, high, x, dtype),
        shapes | st.just(()),
        st.integers(0, 2),
        st.sampled_from([np.float32, np.float64, np.int64]),
    ),
)


@given(seed=seeds, space=array_spaces | st.lists(array_spaces, min_size=1, max_size=3).map(spaces.Tuple))
def test_a_tidied_observation_means_the_same(seed, space):
    space.seed(seed)
    tidy, observation = tidy_observation_space(space), space.sample()
    converted = tidy_observation(observation, space)
    assert tidy.contains(converted) and tidy_observation_space(tidy) is tidy
    assert spaces.flatten(tidy, converted).tolist() == spaces.flatten(space, observation).tolist()


@given(seed=seeds, space=array_spaces, rescaled=st.booleans())
def test_tidy_actions_lie_in_the_original_space_singly_and_in_batches(seed, space, rescaled):
    tidy = tidy_action_space(space, rescaled)
    tidy.seed(seed)
    actions = np.array([tidy.sample() for _ in range(3)])
    for action, converted in zip(actions, original_action(actions, space), strict=True):
        assert space.contains(np.asarray(converted))
        assert np.array_equal(converted, original_action(action, space))
    assert tidy_action_space(tidy, rescaled) is tidy
