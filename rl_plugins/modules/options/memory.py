"""A sample of transitions that covers all that an agent has seen, and the routes through it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn

from rl_plugins.functional.goals import goal_worth, usual_reward

NO_ROUTE = 1e6
_MOST_ROWS, _MOST_NUMBERS = 2**14, 2**21
_UNUSED_KEY, _ROUNDING = 1e300, 1e-6
_REPEATING_SHARE, _SURPRISING_SHARE, _MOST_VOTES = 0.3, 0.5, 4
_CANDIDATES, _KERNEL_WIDTH = 64, 0.5  # the width is a share of a step's mean squared length
_ROWS_PER_REVISION, _MOST_ROUTES = 64, 256
_REWARDS_AVERAGED, _RANGE_MARGIN = 5, 0.5
_UNPAID_SHARE = 0.1  # of what the best way into the same state pays


class Moves(NamedTuple):
    """Transitions between flattened observations, with the actions that are allowed at either end."""

    state: Tensor
    action: Tensor
    next_state: Tensor
    terminated: Tensor
    mask: Tensor
    next_mask: Tensor


class StateIndex(nn.Module):
    """Finds the rows of a ``GoalMemory`` that start at a state, by one random projection of it.

    Attributes:
        states_repeat: whether the environment comes back to exactly the same observations.
        is_map: whether the same action there also has the same outcome most of the time.
    """

    def __init__(self, capacity: int, state_size: int, n_actions: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.projection = nn.Buffer(torch.randn(state_size, dtype=torch.float64, generator=generator))
        self.keys = nn.Buffer(torch.full((capacity,), _UNUSED_KEY, dtype=torch.float64))
        self.rows, self.size = nn.Buffer(torch.full((capacity, n_actions), -1)), nn.Buffer(torch.tensor(0))
        self.states_repeat, self.is_map = nn.Buffer(torch.tensor(False)), nn.Buffer(torch.tensor(False))

    def key(self, state: Tensor) -> Tensor:
        return (state.double() * self.projection).sum(-1)

    def forward(self, state: Tensor) -> Tensor:
        """For each action at ``state`` ``[batch, numbers]``, its row; or -1, as always without a map."""
        size = None if torch.compiler.is_exporting() else int(self.size * self.is_map) or 1
        error, row = (self.key(state).unsqueeze(-1) - self.keys[:size]).abs_().min(-1)
        is_known = self.is_map & (error <= _ROUNDING * (state * self.projection).abs().sum(-1))
        return self.rows[row].where(is_known.unsqueeze(-1), -1)

    def assign(self, row: int, key: Tensor, action: int) -> None:
        siblings = (self.keys == self.keys[row]) & (row < self.size)
        self.rows[siblings] = self.rows[row].where(self.rows[row] != row, -1)
        self.keys[row] = _UNUSED_KEY
        known = self.rows[self.keys == key]
        rows = known[0] if len(known) else torch.full_like(self.rows[0], -1)
        self.keys[row], rows[action] = key, row
        self.rows[self.keys == key] = rows
        self.size.clamp_(min=row + 1)


class GoalMemory(nn.Module):
    """Keeps each distinct state and action once, with its usual outcome of late (Boyer and Moore's vote).

    Once it is full, a new transition replaces a random one if it lies further from the rest than that does
    (Warde-Farley et al. 2019). Where states never repeat, it also replaces its nearest neighbour if that is
    from an earlier task, whose world may have differed. ``weights`` multiply the squared differences between
    two states' columns.

    Attributes:
        visits: how often this task has taken each transition, or one that was nearest to it.
        rewards: the recent mean of what each has paid in this task.
    """

    state: Tensor
    action: Tensor
    next_state: Tensor
    terminated: Tensor
    n_steps: Tensor
    n_repeats: Tensor
    n_surprises: Tensor
    revision: Tensor

    def __init__(self, state_size: int, n_actions: int) -> None:
        super().__init__()
        capacity = min(_MOST_ROWS, _MOST_NUMBERS // state_size)
        state, mask = torch.zeros(state_size), torch.zeros(n_actions, dtype=torch.bool)
        blank = Moves(state, torch.tensor(0), state, torch.tensor(False), mask, mask)
        for name, part in blank._asdict().items():
            self.register_buffer(name, part.new_zeros(capacity, *part.shape))
        self.index = StateIndex(capacity, state_size, n_actions)
        self.visits = nn.Buffer(torch.zeros(capacity))
        self.next_keys = nn.Buffer(torch.zeros(capacity, dtype=torch.float64))
        self.rewards, self.votes = nn.Buffer(torch.zeros(capacity)), nn.Buffer(torch.zeros(capacity))
        self.n_steps, self.n_repeats, self.n_surprises, self.revision = (
            nn.Buffer(torch.tensor(0)) for _ in range(4)
        )
        self._routes: dict[tuple[int, int, float], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_routes": {}}

    def _load_from_state_dict(self, *args: Any) -> None:
        self._routes.clear()
        super()._load_from_state_dict(*args)

    @property
    def size(self) -> int:
        return int(self.index.size)

    def rows(self, index: Tensor | slice) -> Moves:
        return Moves(*(getattr(self, name)[index] for name in Moves._fields))

    def uniform_rows(self, n: int) -> Tensor:
        return torch.randint(self.size, (n,), device=self.visits.device)

    # Adding

    def forget_task(self) -> None:
        self.visits.zero_()
        self.rewards.zero_()

    def add(self, moves: Moves, weights: Tensor, rewards: Tensor) -> None:
        """Take in new steps, each once."""
        index = self.index
        for move, reward in zip(map(Moves._make, zip(*moves, strict=True)), rewards.tolist(), strict=True):
            key, next_key = index.key(move.state), index.key(move.next_state)
            if (same := (index.keys == key) & (self.action == move.action)).any():
                row = int(same.nonzero())
                self.n_repeats += 1
                is_usual = next_key == self.next_keys[row] and move.terminated == self.terminated[row]
                self.n_surprises += not is_usual
                self.votes[row] = min(int(self.votes[row]) + (1 if is_usual else -1), _MOST_VOTES)
                if not self.votes[row]:
                    self.revision += 1
                    self._write(row, move, next_key)
            else:
                row, is_kept = self._place(move, weights)
                if is_kept:
                    self.revision += row < self.size or row % _ROWS_PER_REVISION == 0
                    index.assign(row, key, int(move.action))
                    self._write(row, move, next_key)
                    self.visits[row] = 0
            self.visits[row] += 1
            self.rewards[row] += (reward - self.rewards[row]) / self.visits[row].clamp(max=_REWARDS_AVERAGED)
        self.n_steps += len(moves.action)
        index.states_repeat.copy_(self.n_repeats > _REPEATING_SHARE * self.n_steps)
        index.is_map.copy_(index.states_repeat & (self.n_surprises < _SURPRISING_SHARE * self.n_repeats))

    def _write(self, row: int, move: Moves, next_key: Tensor) -> None:
        self.next_keys[row], self.votes[row] = next_key, 1
        for name, part in move._asdict().items():
            self.get_buffer(name)[row] = part

    def _place(self, move: Moves, weights: Tensor) -> tuple[int, bool]:
        """A row for a new transition, and True; or else the row that stands for it."""
        is_full = self.size == len(self.visits)
        is_inherited = not self.index.states_repeat and bool((self.visits[: self.size] < 1).any())
        if is_full or is_inherited:
            own = (self.state[: self.size] - move.state).square_() @ weights
            distance, nearest = own.where(self.action[: self.size] == move.action, torch.inf).min(0)
            if is_inherited and distance.isfinite() and self.visits[nearest] < 1:
                return int(nearest), True
        if not is_full:
            return self.size, True
        other = int(self.uniform_rows(1))
        others = (self.state - self.state[other]).square_() @ weights
        others[self.index.keys == self.index.keys[other]] = torch.inf
        return (other, True) if distance > others.min() else (int(nearest), False)

    # Asking

    def rare_row(self, weights: Tensor) -> Tensor:
        """Of some rows with few visits, the one around whose next state there have been the fewest."""
        visits, moves, gain = self.visits[: self.size], self.rows(slice(self.size)), weights.sqrt()
        rows = torch.multinomial((1 + visits) ** -2, _CANDIDATES, replacement=True)
        step = ((moves.next_state[rows] - moves.state[rows]).square_() @ weights).mean()
        ends = (moves.next_state - moves.next_state[0]).mul_(gain)
        distances = torch.cdist(ends[rows], ends).square_() / (_KERNEL_WIDTH * step).clamp_min(1e-12)
        return rows[(distances.clamp_(max=30).neg_().exp_() @ visits).argmin()]

    def covers(self, state: Tensor) -> bool:
        """Whether it holds ``state`` or, where states never repeat, that is near their range."""
        seen = torch.cat([self.state[: self.size], self.next_state[: self.size]])
        if self.index.states_repeat and self.size < len(self.visits):
            return bool((seen == state).all(-1).any())
        low, high = seen.aminmax(dim=0)
        return bool(((state - state.clamp(low, high)).abs() <= _RANGE_MARGIN * (high - low)).all())

    def usual_reward(self) -> Tensor:
        """That of this task's transitions, each counted once, so that it does not follow the policy."""
        return usual_reward(self.rewards[self.visits >= 1])

    def worths(self, rewards: Tensor, actions: Tensor, terminated: Tensor, gamma: float) -> Tensor:
        """The ``goal_worth`` of steps that this has taken in."""
        usual, is_tried = self.usual_reward(), self.visits >= 1
        of_action = usual.repeat(len(actions))
        for action in actions.unique() if usual < 0 else ():
            if (rows := is_tried & (self.action == action)).any():
                of_action[actions == action] = usual_reward(self.rewards[rows])
        return goal_worth(rewards, terminated, usual, of_action, gamma)

    def unpaid_arrivals(self, goal: Tensor, gamma: float) -> Tensor:
        """Marks the rows that lead to ``goal`` and earn next to nothing, although another that does pays.

        The reward is then for an action, such as handing something in, and not for the state.
        """
        arrives = (self.next_keys == self.index.key(goal)) & (self.visits >= 1) & self.index.is_map
        if arrives.sum() < 2:
            return torch.zeros_like(arrives)
        worths = self.worths(self.rewards[arrives], self.action[arrives], self.terminated[arrives], gamma)
        return arrives.masked_scatter(arrives, worths.clamp(min=0) < _UNPAID_SHARE * worths.amax())

    def route(self, goal: Tensor, is_fresh: bool = False) -> Tensor:
        """The fewest steps to ``goal`` that start with each row; ``NO_ROUTE`` if there is none, or no map.

        Unless it ``is_fresh``, it may lack the newest rows.
        """
        if not self.index.is_map:
            return torch.full_like(self.visits, NO_ROUTE)
        key = (int(self.revision), self.size * is_fresh, float(self.index.key(goal)))
        if key not in self._routes:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[key] = self._shortest_paths(self.next_keys == key[-1], torch.ones_like(self.visits))
        return self._routes[key]

    def paying_route(self, goal: Tensor, gamma: float, penalties: Tensor) -> Tensor:
        """A fresh ``route`` whose last step is no unpaid arrival. ``penalties`` add steps to a row's one."""
        unpaid = self.unpaid_arrivals(goal, gamma)
        if not (self.index.is_map and (penalties.any() or unpaid.any())):
            return self.route(goal, is_fresh=True)
        return self._shortest_paths((self.next_keys == self.index.key(goal)) & ~unpaid, 1 + penalties)

    def _shortest_paths(self, is_last: Tensor, row_lengths: Tensor) -> Tensor:
        """For each row, the length of the shortest path that starts with it and ends with an ``is_last``."""
        size, steps = self.size, torch.full_like(self.visits, NO_ROUTE)
        starts, ends, terminated, arrives, lengths = (
            x[:size].numpy(force=True)
            for x in (self.index.keys, self.next_keys, self.terminated, is_last, row_lengths)
        )
        keys, nodes = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        goal, nowhere, n = len(keys), len(keys) + 1, len(keys) + 2
        starts, ends = nodes[:size], np.select([arrives, terminated], [goal, nowhere], nodes[size:])
        order = np.argsort(lengths)  # of two actions with the same outcome, the graph has the cheaper
        edges = order[np.unique((ends * n + starts)[order], return_index=True)[1]]
        backward = csr_matrix((lengths[edges], (ends[edges], starts[edges])), (n, n))
        distances = dijkstra(backward, indices=goal)
        steps[:size] = torch.from_numpy(np.minimum(lengths + distances[ends], NO_ROUTE))
        return steps
