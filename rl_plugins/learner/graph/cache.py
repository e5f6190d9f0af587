"""Decide, at each call, between a graph and the Python that it was made from."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rl_plugins.learner.graph.graph import Graph
from rl_plugins.learner.graph.watch import Snapshot

Mode = bool | Literal["trace", "background"]
Pack = Callable[[Sequence[Tensor]], Any]
Pass = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Pack]]
_layout = attrgetter("shape", "dtype", "device")
_MAX_GRAPHS = 8
_MAX_CASES = 32
_MAX_UNSTEADY = 3


def checked_mode(compile: Any) -> Mode:
    if not isinstance(compile, str):
        return bool(compile)
    if compile not in ("trace", "background"):
        raise ValueError(f"compile must be False, True, 'trace' or 'background', got {compile!r}.")
    return "trace" if compile == "trace" else "background"


def device_type_of(tensors: Iterable[Tensor]) -> str:
    """That of the first. ``is_cpu`` is several times faster to read."""
    first = next(iter(tensors), None)
    return "cpu" if first is None or first.is_cpu else first.device.type


def _changes_kernels(device_type: str) -> bool:
    return torch.is_anomaly_enabled() or torch.is_autocast_enabled(device_type)


class GraphCache:
    """Keeps one graph for each form of input and each set of a module's settings.

    A new case first runs eagerly. That creates lazy state, reports bad input with an ordinary traceback,
    spares one-off shapes a build, and shows whether a run changes Python state, which a graph would not.
    Whatever stands in the way of a graph, the call runs eagerly, and one warning says why.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.graphs: dict[Hashable, Any] = {}
        self._awaited: dict[Hashable, Any] = {}  # graphs that other processes are compiling
        self._steady: set[Hashable] = set()
        self._n_unsteady = 0
        self._builds = True
        self._said: set[str] = set()
        # While the snapshot is current, the input's form is enough to find what to run.
        self._snapshot: Snapshot | None = None
        self._ready: dict[Hashable, Callable[..., Any]] = {}

    def _eager(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def _inspect(self) -> Snapshot:
        raise NotImplementedError

    def _build(self, snapshot: Snapshot, *arguments: Any) -> Any:
        """Gives something that has the ``graph``."""
        raise NotImplementedError

    def _bind(self, built: Any, snapshot: Snapshot, *arguments: Any) -> Callable[..., Any]:
        """What takes the place of ``_eager``, on the snapshot's tensors."""
        raise NotImplementedError

    def _call(self, form: Hashable, device_type: str, *arguments: Any) -> Any:
        if self._awaited and not _changes_kernels(device_type):  # autocast would be compiled in
            self._attempt(self._collect)
        if not (self._builds or self.graphs):
            return self._eager(*arguments)
        if _changes_kernels(device_type):
            self._say("autocast or anomaly detection is on")
            return self._eager(*arguments)
        if self._snapshot is not None and not self._snapshot.is_current():
            self._snapshot = None
            self._ready.clear()
        if (run := self._ready.get(form)) is not None:
            return run(*arguments)
        before = self._attempt(self._prepare, form, arguments)
        if (run := self._ready.get(form)) is not None:
            return run(*arguments)
        result = self._eager(*arguments)
        if before is not None:
            self._attempt(self._compare, form, before)
        return result

    def _collect(self) -> None:
        for case in [case for case, built in self._awaited.items() if not built.graph.build.is_running()]:
            built = self._awaited.pop(case)
            built.graph.finish()
            self.graphs[case] = built
            self._ready.clear()

    def _attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except Exception as error:  # noqa: BLE001  (the eager run raises whatever is the caller's to mend)
            lines = str(error).strip().splitlines()
            telling = next((line for line in lines if "error:" in line), " ".join(lines[:2]))
            self._stop_building(f"no graph could be built: {telling[:300]} ({type(error).__name__})")
            return None

    def _prepare(self, form: Hashable, arguments: tuple[Any, ...]) -> Snapshot:
        """Fill ``_ready``, unless the case must first be watched through an eager run."""
        snapshot = self._inspect()
        case = (form, snapshot.signature)
        if snapshot.obstacle is not None:
            self._say(snapshot.obstacle)
        elif case not in self.graphs and case not in self._awaited and self._builds:
            if len(self.graphs) + len(self._awaited) >= _MAX_GRAPHS or len(self._steady) >= _MAX_CASES:
                self._stop_building("batch shapes or settings keep changing")
            elif case not in self._steady:
                return snapshot
            else:
                built = self._without_side_effects(snapshot, self._build, snapshot, *arguments)
                (self.graphs if built.graph.build is None else self._awaited)[case] = built
                snapshot = self._inspect()
        built = None if snapshot.obstacle else self.graphs.get(case)
        if len(self._ready) >= _MAX_CASES:
            self._ready.clear()
        self._ready[form] = self._eager if built is None else self._bind(built, snapshot, *arguments)
        self._snapshot = snapshot
        return snapshot

    def _without_side_effects(self, before: Snapshot, run: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = run(*arguments)
            if not self._inspect().agrees_with(before):
                raise RuntimeError("a run changes an attribute of one of its modules")
        except BaseException:
            before.restore_settings()
            raise
        return result

    def _compare(self, form: Hashable, before: Snapshot) -> None:
        after = self._inspect()
        self._n_unsteady = 0 if after.agrees_with(before) else self._n_unsteady + 1
        if not self._n_unsteady:
            self._steady.add((form, after.signature))
        elif self._n_unsteady >= _MAX_UNSTEADY:
            self._stop_building("every run changes an attribute of one of its modules")

    def _stop_building(self, reason: str) -> None:
        self._builds = False
        self._say(reason)

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            warnings.warn(f"Running {self.what} eagerly, because {reason}.", stacklevel=2)


class Shortcut(NamedTuple):
    """``run(tensors)`` checks nothing. It gives the eager result as long as ``is_current()``."""

    run: Callable[[Sequence[Tensor]], Any]
    is_current: Callable[[], bool]


class _BuiltPass(NamedTuple):
    graph: Graph
    pack: Pack


def _form(tensors: Sequence[Tensor], key: Hashable) -> Hashable:
    return key, *map(_layout, tensors), *map(Tensor.stride, tensors)


class TracedPass(GraphCache):
    """Runs a function of tensors that reads ``module``, and writes no weights.

    Args:
        mode: True and ``"background"`` compile it. ``"trace"`` calls the same kernels in the same order, for
            the same bits.
        stock_only: whether a user's code always runs as Python.
    """

    def __init__(self, what: str, module: nn.Module, mode: Mode, stock_only: bool = False) -> None:
        super().__init__(what)
        self.module, self.mode, self.stock_only = module, mode, stock_only

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.module, self.mode, self.stock_only)

    def __call__(self, function: Pass, tensors: Sequence[Tensor], key: Hashable = None) -> Any:
        """``pack(outputs)``, where ``function(tensors)`` returns both. ``key`` is whatever else it reads."""
        return self._call(_form(tensors, key), device_type_of(tensors), function, tensors)

    def shortcut(self, tensors: Sequence[Tensor], key: Hashable = None) -> Shortcut | None:
        """The graph for such a call, if there is one, for a caller that knows its inputs' form to repeat."""
        run, snapshot = self._ready.get(_form(tensors, key), self._eager), self._snapshot
        if run == self._eager or snapshot is None:
            return None
        kind = device_type_of(tensors)
        return Shortcut(partial(run, None), lambda: snapshot.is_current() and not _changes_kernels(kind))

    def _eager(self, function: Pass, tensors: Sequence[Tensor]) -> Any:  # type: ignore[override]
        outputs, pack = function(tensors)
        return pack(outputs)

    def _inspect(self) -> Snapshot:
        snapshot = Snapshot(self.module)
        if self.stock_only and not snapshot.is_stock:
            snapshot.obstacle = "the policy has a custom module"
        return snapshot

    def _build(self, snapshot: Snapshot, function: Pass, tensors: Sequence[Tensor]) -> Any:  # type: ignore[override]
        # Each input gets its own memory, or two that share a tensor today would share an input for good.
        data, packs = [tensor.detach().clone() for tensor in tensors], []
        if [x.stride() for x in data] != [x.stride() for x in tensors]:
            raise ValueError("an input is not dense in memory")

        def run() -> Sequence[Tensor]:
            outputs, pack = function(data)
            packs.append(pack)
            return outputs

        graph = Graph(run, snapshot.tensors, data, self.mode != "trace", self.mode == "background")
        return _BuiltPass(graph, packs[0])

    def _bind(self, built: Any, snapshot: Snapshot, *arguments: Any) -> Callable[..., Any]:
        capture = self.mode != "trace" and arguments[1][0].is_cuda
        run, pack = built.graph.bind(snapshot.tensors, capture, "acting step"), built.pack
        return lambda _function, tensors: pack(run(tensors))
