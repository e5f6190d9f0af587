import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs import ExplorationType, GymWrapper, SerialEnv, set_exploration_type
from torchrl.modules import QValueActor

from rl_plugins import modules
from rl_plugins.objectives import OptionCriticLoss
from tests.support import Toy

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def two_envs(categorical=True):
    makers = [lambda n=n: GymWrapper(Toy(length=n), categorical_action_encoding=categorical) for n in (3, 5)]
    return SerialEnv(2, makers)


def collect(env, actor):
    """Two batches, joined, so that state must also survive the boundary between them."""
    collector = Collector(
        env, actor, frames_per_batch=62, total_frames=124, auto_register_policy_transforms=True
    )
    return torch.cat([batch.clone() for batch in collector], -1)


def assert_lasts_an_episode(index, data):
    changed, starts = index[:, 1:] != index[:, :-1], data["is_init"][:, 1:, 0]
    assert not (changed & ~starts).any()
    assert changed.any(-1).all() and not torch.equal(starts[0], starts[1])


@pytest.mark.parametrize("categorical", [False, True])
def test_a_collector_carries_the_option_and_resets_it_per_environment(categorical):
    env, network = two_envs(categorical), modules.OptionCriticNetwork(3, 2, 4)
    network.module.actor[-1].bias.data[::3] = -50  # β = 0
    data = collect(env, modules.OptionCriticActor(network, env.action_spec))
    assert_lasts_an_episode(data["option"], data)
    assert not data["option_switched"].any()
    assert data["action"].shape == ((2, 62) if categorical else (2, 62, 2))
    assert OptionCriticLoss(network)(data)["loss_critic"] > 0


def test_previous_option_is_the_last_steps_option():
    env = two_envs()
    data = collect(env, modules.OptionCriticActor(modules.OptionCriticNetwork(3, 2, 4), env.action_spec))
    running = ~data["is_init"][:, 1:, 0]
    assert torch.equal(data["previous_option"][:, 1:][running], data["option"][:, :-1][running])
    changed = (data["option"] != data["previous_option"]) & ~data["is_init"][..., 0]
    assert changed.any() and data["option_switched"][changed].all()


def test_option_actor_serves_several_agents_and_anneals():
    network = modules.OptionCriticNetwork(3, 2, 4, in_key=("agents", "observation"))
    actor = modules.OptionCriticActor(
        network,
        Categorical(2),
        eps_end=0.5,
        annealing_num_steps=10,
        action_key=("agents", "action"),
        agent_shape=[3],
    )
    actor.step(5)
    agents = {"observation": torch.randn(2, 3, 3), "previous_option": torch.zeros(2, 3).long()}
    data = actor(TensorDict(agents=agents, is_init=torch.ones(2, 1).bool(), batch_size=[2]))
    assert data["next", "agents", "previous_option"].shape == data["agents", "action"].shape == (2, 3)
    assert (data["agents", "option_epsilon"] == 0.75).all()


def test_one_member_acts_for_a_whole_episode():
    env, ensemble = two_envs(), modules.EnsembleQNetwork(3, 2, 10)
    network = TensorDictModule(ensemble, ["observation"], ["action_value"])
    data = collect(env, TensorDictSequential(network, modules.MemberPerEpisode(env.action_spec)))
    assert_lasts_an_episode(data["member"], data)
    preferred = ensemble(data["observation"]).argmax(-1).gather(-1, data["member"].unsqueeze(-1))
    assert torch.equal(data["action"], preferred.squeeze(-1))


def state(mask=(1, 1, 1)):
    values = torch.tensor([[2.0, 1.9, -1], [2, 1.9, -1], [-3, 1.9, 9]])
    return TensorDict(
        action_value=values, valid=torch.tensor(mask), member=torch.tensor(0), is_init=torch.tensor([False])
    )


RULES = [
    (modules.MemberPerEpisode, {}, 0, 1),
    (modules.MajorityVote, {}, 0, 1),
    (modules.MeanPlusStd, {"kappa": 1.0}, 2, 0),
    (modules.MeanPlusStd, {"kappa": -1.0}, 1, 0),
]


@pytest.mark.parametrize(("rule", "settings", "best", "second"), RULES)
def test_rules_choose_the_best_valid_action(rule, settings, best, second):
    actor = rule(OneHot(3, dtype=torch.long), action_mask_key="valid", **settings)
    assert actor(state())["action"].argmax() == best
    assert actor(state([action != best for action in range(3)]))["action"].argmax() == second
    with pytest.raises(ValueError, match="no valid action"):
        actor(state((0, 0, 0)))
    with pytest.raises(TypeError, match="Discretize"):
        rule(Bounded(-1, 1, (1,)), **settings)


def test_evaluation_takes_a_vote():
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert modules.MemberPerEpisode(Categorical(3))(state().set("member", torch.tensor(2)))["action"] == 0


def test_select_bound():
    data = modules.SelectBound("upper")(TensorDict(action_value=torch.arange(6.0).view(6, 1)))
    assert data["action_value"].flatten().tolist() == [4, 5]


def test_safe_action_explores_only_what_the_gp_clears():
    model = modules.RewardModel(1, 3, fit_interval=None, noise=0.01)
    actions = torch.tensor([0] * 30 + [1] * 2 + [2] * 1)
    inputs = model.inputs(torch.zeros(33, 1), actions, None, torch.Size([33]))
    model.gp.observe(inputs, torch.tensor([1.0, 1.0, -5.0])[actions])
    data = TensorDict(observation=torch.zeros(1), action_value=torch.tensor([[1.0, 0, 9]]))
    actor = modules.SafeAction(Categorical(3), model, threshold=0.0)
    assert actor(data)["action"] == 1
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert actor(data)["action"] == 0


def test_exponential_epsilon():
    explorer = modules.ExponentialEGreedy(Categorical(2), 1.0, 0.01, 100)
    explorer.step(50)
    assert explorer.eps.item() == pytest.approx(0.1)


def test_fresh_noise_at_each_step_and_none_in_evaluation():
    actor = modules.FreshNoise(QValueActor(modules.q_network(3, 2, noisy=True), action_space="categorical"))
    for mode, n_distinct in ((ExplorationType.RANDOM, 3), (ExplorationType.DETERMINISTIC, 1)):
        with set_exploration_type(mode):
            values = {
                actor(TensorDict(observation=torch.ones(3)))["action_value"][0].item() for _ in range(3)
            }
        assert len(values) == n_distinct
