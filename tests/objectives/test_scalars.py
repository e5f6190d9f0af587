"""Numbers as sweeps and environments give them: NumPy's, and bounds that stand for none."""

import io

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Bounded, Categorical

from rl_plugins import modules, objectives
from tests.meta_support import continuous_transitions, discrete_sac_networks, sac_networks
from tests.objectives.test_contract import actor_and_critic
from tests.support import option_transitions, scored

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


class NoDoubles(TorchDispatchMode):
    """As on Apple's MPS."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, func
        return result


def parts(i, f, b):
    """Actors and losses whose integers, floats and flags are of the types ``i``, ``f`` and ``b``."""
    spec, small = Categorical(2), {"hidden": [i(4)]}
    heads = modules.OptionCriticNetwork(i(3), i(2), i(2), continuous=b(False), log_std_init=f(0), **small)
    schedule = {"eps_init": f(0.5), "eps_end": f(0.25), "annealing_num_steps": i(8)}
    yield modules.OptionCriticActor(heads, spec, **schedule)
    costs = {"deliberation_cost": f(0.5), "entropy_coeff": f(0.25)}
    yield objectives.OptionCriticLoss(heads, delay_value=b(False), **costs).make_value_estimator(gamma=f(0.5))
    yield objectives.ProximalOptionCriticLoss(heads, clip_value=f(0.5), normalize_advantage=b(True), **costs)
    yield objectives.ClipPPOLoss(*actor_and_critic(()), clip_epsilon=f(0.125), clip_value=b(True))
    yield objectives.A2CLoss(*actor_and_critic(()), critic_coeff=f(0.5))
    network = modules.q_network(i(3), i(2), dueling=b(True), noisy=b(True), **small)
    yield objectives.DQNLoss(network, double_dqn=b(True), use_prioritized_weights=b(False))
    members = modules.EnsembleQNetwork(i(3), i(2), i(2), prior_scale=f(0.5), copies=i(3), **small)
    network = TensorDictModule(members, ["observation"], ["action_value"])
    yield objectives.EnsembleDQNLoss(network, bootstrap=b(False))
    yield TensorDictSequential(network, modules.MeanPlusStd(spec, f(0.5)))
    yield modules.ExponentialEGreedy(spec, **schedule)
    alpha = {"alpha_init": f(0.5), "min_alpha": f(0.25), "max_alpha": f(2), "target_entropy": f(-1)}
    yield objectives.SACLoss(*sac_networks(stacked=False), num_qvalue_nets=i(2), reward_scale=f(2), **alpha)
    actor = discrete_sac_networks()[0]
    critics = TensorDictModule(
        modules.StackedCritics(i(3), i(2), i(2), **small), ["observation"], ["action_value"]
    )
    yield objectives.DiscreteSACLoss(actor, critics, num_actions=i(2), num_qvalue_nets=None, **alpha)
    encoder = modules.RecurrentContextEncoder(
        i(6), i(2), features=modules.ContextFeatures(n_actions=i(2)), **small
    )
    inner = objectives.DiscreteSACLoss(
        *discrete_sac_networks(latent=2), num_actions=i(2), num_qvalue_nets=None
    )
    yield objectives.PEARLLoss(inner, encoder, kl_coeff=f(0.5))


def outcomes(i, f, b):
    torch.manual_seed(0)
    for part in parts(i, f, b):
        batch = scored(option_transitions((2, 3)))
        if isinstance(part, objectives.SACLoss):
            batch["action"] = torch.rand(2, 3, 2)
        if isinstance(part, objectives.PEARLLoss):
            batch.batch_size = [2]
            batch["context"] = batch.clone()
        for name in ("entropy_coeff", "kl_coeff", "reward_scale"):
            if hasattr(part, name):
                setattr(part, name, f(0.75))
        if hasattr(part, "step"):
            part.step(i(4))
        torch.save(part.state_dict(), saved := io.BytesIO())
        part.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        yield part(batch).flatten_keys().to_dict()


@pytest.mark.parametrize("kinds", [(np.int64, np.float64, np.bool_), (np.int32, np.float32, np.bool_)])
def test_numpy_scalars_give_what_pythons_give_and_no_float64(kinds):
    with NoDoubles():
        assert_close(list(outcomes(*kinds)), list(outcomes(int, float, bool)))


@pytest.mark.parametrize("limit", [1e20, torch.finfo().max, torch.inf])
def test_bounds_that_stand_for_none(limit):
    with pytest.raises(ValueError, match="unbounded in practice"):
        objectives.SACLoss(*sac_networks(low=-limit, high=limit), num_qvalue_nets=None, target_entropy=-2.0)
    network = modules.OptionCriticNetwork(3, 2, 2, continuous=True)
    batch = modules.OptionCriticActor(network, Bounded(-limit, limit, (2,)))(option_transitions())
    assert batch["action"].equal(batch["unclipped_action"]) and batch["action"].abs().max() < 10


def test_wide_but_real_bounds_are_kept():
    loss = objectives.SACLoss(*sac_networks(low=0.0, high=1e6), num_qvalue_nets=None, target_entropy=-2.0)
    assert loss.action_centre == loss.action_radius == 5e5
    assert loss(continuous_transitions())["loss_actor"].isfinite()
