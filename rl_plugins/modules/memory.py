"""LSTMs between the features and the heads of an actor and a critic."""

from typing import Any

import torch
from torch import Tensor, nn


class _Lstm(nn.Module):
    """One step of a stack of cells. Its state is one vector: h and c of each layer in turn."""

    def __init__(
        self, in_features: int, size: int, n_layers: int, bias: bool = True, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.cells = nn.ModuleList(
            nn.LSTMCell(size if i else in_features, size, bias) for i in range(n_layers)
        )
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, list[Tensor]]:
        parts, following = state.chunk(2 * len(self.cells), -1), []
        for i, cell in enumerate(self.cells):
            features, carried = cell(self.dropout(features) if i else features, parts[2 * i : 2 * i + 2])
            following += [features, carried]
        return features, following


class Memory(nn.Module):
    """The actor's LSTM and the critic's, with the arguments and defaults of sb3-contrib's policies.

    Args:
        shared_lstm: the critic reads the actor's LSTM, and does not train it.
        enable_critic_lstm: the critic has an LSTM of its own. With neither, it has no memory.
        lstm_kwargs: ``bias``, and ``dropout`` between layers.
        sequence_length: how many steps gradients flow back through.
    """

    def __init__(
        self,
        in_features: int,
        lstm_hidden_size: int = 256,
        n_lstm_layers: int = 1,
        shared_lstm: bool = False,
        enable_critic_lstm: bool = True,
        lstm_kwargs: dict[str, Any] | None = None,
        sequence_length: int = 32,
    ) -> None:
        if min(lstm_hidden_size, n_lstm_layers, sequence_length) < 1:
            raise ValueError("lstm_hidden_size, n_lstm_layers and sequence_length must be at least 1.")
        if shared_lstm and enable_critic_lstm:
            raise ValueError(
                "With shared_lstm the critic has no LSTM of its own: set enable_critic_lstm=False."
            )
        if unknown := sorted(set(lstm_kwargs or ()) - {"bias", "dropout"}):
            raise ValueError(f"lstm_kwargs takes bias and dropout, not {unknown}.")
        super().__init__()
        shape, options = (in_features, lstm_hidden_size, n_lstm_layers), lstm_kwargs or {}
        self.actor = _Lstm(*shape, **options)
        self.critic = _Lstm(*shape, **options) if enable_critic_lstm else None
        self.projection = None if shared_lstm or enable_critic_lstm else nn.Linear(*shape[:2])
        self.out_features, self.sequence_length = lstm_hidden_size, sequence_length
        self.state_size = 2 * lstm_hidden_size * n_lstm_layers * (1 + enable_critic_lstm)

    def forward(
        self, actor_input: Tensor, critic_input: Tensor, state: Tensor, continues: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actor's features, the critic's, and the state after each step.

        Each step starts from its own ``state``, as it was when the agent acted. Given ``continues``,
        ``[time, sequence]``, the steps that it marks start from the result of the step before instead.
        """
        inputs = (actor_input, critic_input, state.to(actor_input.dtype))
        if continues is None:
            found = self._step(*(x.reshape(-1, x.shape[-1]) for x in inputs))
            actor, critic, following = (x.reshape(*state.shape[:-1], x.shape[-1]) for x in found)
            return actor, critic, following
        steps: list[tuple[Tensor, Tensor, Tensor]] = []
        for actor, critic, stored, follows in zip(*inputs, continues.unsqueeze(-1), strict=True):
            steps.append(self._step(actor, critic, steps[-1][2].where(follows, stored) if steps else stored))
        actor, critic, following = map(torch.stack, zip(*steps, strict=True))
        return actor, critic, following

    def _step(self, actor: Tensor, critic: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = (state,) if self.critic is None else state.chunk(2, -1)
        actor, following = self.actor(actor, states[0])
        if self.critic is None:
            critic = actor.detach() if self.projection is None else self.projection(critic)
        else:
            critic, more = self.critic(critic, states[1])
            following += more
        return actor, critic, torch.cat(following, -1)
