"""Asking a TorchRL value estimator for returns, and forms of its estimators that trace as one graph."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, ValueEstimatorBase

from rl_plugins.functional import lambda_returns

_STOCK_TD0 = TD0Estimator.value_estimate


class _Traceable(ValueEstimatorBase):
    """TorchRL's vectorized λ-return reads tensors in Python, and its loop makes a graph grow with time."""

    def value_estimate(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        """As in TorchRL. Given just ``next_value`` and ``time_dim``, this takes log₂ T traceable steps."""
        keys = self.tensor_keys
        if (
            args
            or set(kwargs) != {"next_value", "time_dim"}
            or keys.steps_to_next_obs in tensordict.keys(True)
        ):
            return super().value_estimate(tensordict, *args, **kwargs)
        reward, done, terminated = (tensordict["next", x] for x in (keys.reward, keys.done, keys.terminated))
        lmbda = getattr(self, "lmbda", 1.0)
        return lambda_returns(
            reward, kwargs["next_value"], done, terminated, self.gamma, lmbda, kwargs["time_dim"]
        )


class TraceableTD1(_Traceable, TD1Estimator):
    """TorchRL's ``TD1Estimator``."""


class TraceableTDLambda(_Traceable, TDLambdaEstimator):
    """TorchRL's ``TDLambdaEstimator``."""


class TraceableGAE(_Traceable, GAE):
    """TorchRL's ``GAE``."""


TRACEABLE: dict[type, Any] = {
    TD1Estimator: TraceableTD1,
    TDLambdaEstimator: TraceableTDLambda,
    GAE: TraceableGAE,
}


def is_stock_td0(estimator: ValueEstimatorBase) -> bool:
    """Whether calling it would just give r + γV', at a cost that shows in a small update."""
    return getattr(estimator.value_estimate, "__func__", None) is _STOCK_TD0


def estimate_returns(
    estimator: ValueEstimatorBase,
    data: TensorDictBase,
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    time_dim: int | None,
) -> Tensor:
    """The estimator's value targets for ``data``, with these tensors of one shape in place of its own."""
    keys, batch = estimator.tensor_keys, data.clone(False)
    for key, signal in ((keys.reward, reward), (keys.done, done), (keys.terminated, terminated)):
        batch.set(("next", key), signal)
    if time_dim is None:
        return estimator.value_estimate(batch, next_value=next_value)
    if isinstance(estimator, _Traceable) or not isinstance(estimator, GAE):
        return estimator.value_estimate(batch, next_value=next_value, time_dim=time_dim)
    # GAE takes its values from the batch, unless it has a network. Its target is the λ-return if each
    # step's value is the one that the last step bootstrapped from.
    batch.set(keys.value, next_value.roll(1, time_dim)).set(("next", keys.value), next_value)
    network, vars(estimator)["value_network"] = estimator.value_network, None
    try:
        return estimator.value_estimate(batch, time_dim=time_dim)
    finally:
        vars(estimator)["value_network"] = network
