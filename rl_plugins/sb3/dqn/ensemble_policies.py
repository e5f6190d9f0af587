"""Policies over many Q heads."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from rl_plugins.functional.bounds import BOUNDS
from rl_plugins.learner.graph.internals import set_mode
from rl_plugins.modules import Agent
from rl_plugins.modules.agents.values import EnsembleAgent
from rl_plugins.modules.ensemble import WithPrior, ensemble_head
from rl_plugins.modules.q_layout import QNetwork
from rl_plugins.modules.scales import Scales
from rl_plugins.sb3.common.policy import AgentPolicy, State, require_indices
from rl_plugins.sb3.dqn import policies

MEMBER_RULES = ("member", "vote", "mean")
SAFE_RULES = ("safe", "shield")
BOUND_RULES = {"mean": "middle", "optimistic": "upper", "pessimistic": "lower"}
BOUND_RULES |= dict.fromkeys(SAFE_RULES, "middle")


class MlpPolicy(AgentPolicy, policies.MlpPolicy):
    """``q_net`` gives ``[batch, heads, actions]``. The state of ``predict`` is the episode's member.

    With ``bounded``, each member has three heads, and ``rule`` says which bound to act on.
    """

    # Set by GPBoundedDQN, which owns the GP.
    make_safe: Callable[[EnsembleAgent], Agent] | None = None
    index_dim: int | None = None
    has_scales, optimism = False, 1.0
    action_mask = policies.MlpPolicy.action_mask

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        *,
        n_members: int = 20,
        prior_scale: float | str = 5.0,
        has_scales: bool = False,
        index_dim: int | None = None,
        optimism: float = 1.0,
        bounded: bool = False,
        rule: str = "member",
        kappa: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self.n_states = self.n_members = n_members
        self.prior_scale, self.bounded, self.index_dim = prior_scale, bounded, index_dim
        self.has_scales, self.optimism = has_scales or prior_scale == "auto", optimism
        self.set_rule(rule, kappa)
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            # Members need hidden layers of their own to differ, even on top of a CNN.
            net_arch if net_arch is not None else [64, 64] if bounded or index_dim else [50, 50],
            **kwargs,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "make_safe"}

    def set_rule(self, rule: str, kappa: float = 0.0) -> None:
        """Change how the heads' values become an action."""
        known = tuple(BOUND_RULES) if self.bounded else MEMBER_RULES
        if rule not in known:
            raise ValueError(f"act must be one of {known}, got {rule!r}.")
        if kappa and (self.bounded or rule != "mean"):
            raise ValueError(
                "kappa weighs the members' spread, and only BootstrappedDQN's act='mean' uses it."
            )
        self.rule, self.kappa = rule, kappa

    def set_training_mode(self, mode: bool) -> None:
        """Twice for each update, so not through ``WithPrior.train``, which is slow."""
        if self.q_net.training != mode:
            set_mode(self.q_net.network, mode)  # type: ignore[arg-type]
        vars(self)["training"] = vars(self.q_net)["training"] = mode

    def make_q_net(self) -> Any:
        is_discrete = isinstance(self.observation_space, spaces.Discrete)
        as_index = is_discrete and self.features_extractor_class is FlattenExtractor
        options: dict[str, Any] = {
            "copies": len(BOUNDS) if self.bounded else 1,
            "index_input": as_index,
            "index_dim": self.index_dim,
        }

        def build(noisy: bool) -> nn.Module:
            def make_head(size: int) -> nn.Module:
                shape = (size, self._n_outputs, self.n_members, self.net_arch, self.activation_fn)
                return ensemble_head(*shape, dueling=self.dueling, noisy=noisy, **options)

            return QNetwork(self.layout, self._make_features(as_index), make_head)

        network, prior = build(self.noisy), build(False) if self.prior_scale else None
        scales = self._make_scales() if self.has_scales else None
        return WithPrior(network, prior, self.prior_scale, scales, self.optimism)

    def _make_scales(self) -> Scales:
        """Images have a scale of their own, and a user's extractor may count on the environment's units."""
        space, layout = self.layout.context_space, self.layout
        parts = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        shapes: dict[Any, Sequence[int]] = {
            key: part.shape
            for key, part in parts.items()
            if isinstance(part, spaces.Box)
            and not is_image_space(part)
            and self.features_extractor_class in (FlattenExtractor, CombinedExtractor)
        }
        if layout.candidate_key is not None:
            shapes[layout.candidate_key] = (layout.candidate_dim,)
        # A candidate's value must not depend on the others.
        shrinks_gaps = layout.candidate_key is None and self.index_dim is None
        return Scales(shapes, (layout.candidate_key, layout.mask_key), shrinks_gaps)

    @property
    def agent(self) -> Agent:
        return self._agent_with(self.make_safe)

    def _agent_with(self, make_safe: Callable[[EnsembleAgent], Agent] | None) -> Agent:
        rule = self.rule
        if not self.bounded:
            pool: Any = "mean" if rule == "mean" else "vote"
            return self._with_noise(EnsembleAgent(self.q_net, rule == "member", pool, self.kappa))
        agent = EnsembleAgent(self.q_net, True, "mean", bound=BOUND_RULES[rule])
        if rule not in SAFE_RULES:
            return self._with_noise(agent)
        if make_safe is None:
            raise RuntimeError("Safe acting needs the GP: load the whole GPBoundedDQN, not its policy alone.")
        return self._with_noise(make_safe(agent))

    def act(self, observation: Any, state: Tensor, is_first: Tensor, deterministic: bool) -> Sequence[Tensor]:
        """The actions and the members, for a batch of observation tensors."""
        decision = self.agent.act(
            observation, (state,), is_first, deterministic, self.action_mask(observation)
        )
        return decision.action, *decision.state

    def _check_state(self, state: State) -> None:
        require_indices(state[0], self.n_members)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "n_members",
            "prior_scale",
            "has_scales",
            "index_dim",
            "optimism",
            "bounded",
            "rule",
            "kappa",
        )
        return {**super()._get_constructor_parameters(), **{name: getattr(self, name) for name in names}}


class CnnPolicy(MlpPolicy):
    """For images. The members share one torso, and their priors share a frozen one."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
