import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins.modules import CandidateScorer, EnsembleLinear, EnsembleQNetwork, noise_scale, q_network


def test_members_and_priors_differ_at_the_start():
    ensemble, x = EnsembleQNetwork(3, 2, 4, prior_scale=3.0), torch.randn(5, 7, 3)
    learned, prior = ensemble.network(x), ensemble.prior(x)
    assert_close(ensemble(x), learned + 3 * prior)
    assert learned.shape == (5, 7, 4, 2)
    assert len(torch.cat([learned[0, 0], prior[0, 0]]).unique(dim=0)) == 8


def test_copies_of_a_member_start_equal():
    values = EnsembleQNetwork(3, 2, 2, copies=3)(torch.randn(3)).view(3, 2, 2)
    assert_close(values, values[:1].expand(3, 2, 2))
    assert not torch.equal(values[0, 0], values[0, 1])


def test_index_input_equals_one_hot():
    indexed, dense = EnsembleQNetwork(5, 2, 3, index_input=True), EnsembleQNetwork(5, 2, 3)
    dense.load_state_dict(indexed.state_dict())
    states = torch.randint(5, (4, 2))
    assert_close(indexed(states), dense(torch.eye(5)[states]))


def test_ensemble_noise_has_the_factorized_variance_and_is_off_in_evaluation():
    layer, x = EnsembleLinear(4, 1, n_members=20_000, noisy=True), torch.ones(1, 4)
    quiet = layer(x)
    with set_exploration_type(ExplorationType.RANDOM):
        noise = layer(x) - quiet
    mean_abs = (2 / torch.pi) ** 0.5  # the variance of sign(x)√|x|
    assert noise.var().item() == pytest.approx(0.25**2 * mean_abs * (4 * mean_abs + 1), rel=0.05)
    assert torch.equal(layer(x), quiet) and noise_scale(layer) == 0.25


@pytest.mark.parametrize("make", [lambda: q_network(5, 1), lambda: EnsembleQNetwork(5, 1, 3)])
def test_a_candidates_score_depends_on_it_and_the_context_alone(make):
    network, candidates, context = make(), torch.randn(2, 4, 3), torch.randn(2, 2)
    scores = CandidateScorer(network)(candidates, torch.ones(2, 4), context)
    assert_close(scores[1, ..., 2], network(torch.cat([candidates[1, 2], context[1]])).squeeze(-1))
