"""What the new algorithms cost beside their nearest plain relatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed.timing import Options, interleave, print_milliseconds, repeat
from rl_plugins import sb3

MODES = {"eager": False, "compiled": True}
UPDATES = 60
Contenders = dict[str, Callable[[], Any]]
Row = tuple[Contenders, int, list[tuple[str, str]]]


def updates(model: Any, steps: int = 600) -> Callable[[], None]:
    """A round of updates, sampling included, one per ``train`` as in ``learn``."""
    model.learn(steps)
    model.train(110, model.batch_size)
    return repeat(partial(model.train, 1, model.batch_size), UPDATES)


def cartpole(algorithm: Any, width: int, device: str, **settings: Any) -> Any:
    policy_kwargs = {"net_arch": [width, width]}
    return algorithm(
        "MlpPolicy",
        "CartPole-v1",
        batch_size=128,
        policy_kwargs=policy_kwargs,
        seed=0,
        device=device,
        **settings,
    )


def ensemble(device: str) -> Row:
    """The loop trains 20 separate DQNs, which have no prior to evaluate."""
    loop = [updates(cartpole(stable_baselines3.DQN, 50, device), 100) for _ in range(20)]
    contenders: Contenders = {"loop": lambda: [member() for member in loop]}
    for mode, compile in MODES.items():
        contenders[mode] = updates(cartpole(sb3.BootstrappedDQN, 50, device, compile=compile))
    return contenders, UPDATES, [("loop", mode) for mode in MODES]


def gp_bounds(device: str) -> Row:
    """CartPole's states never repeat, so the GP is at its full capacity."""
    contenders: Contenders = {"SB3 DQN": updates(cartpole(stable_baselines3.DQN, 64, device))}
    for mode, compile in MODES.items():
        contenders[f"DQN {mode}"] = updates(cartpole(sb3.DQN, 64, device, compile=compile))
        contenders[f"GP {mode}"] = updates(cartpole(sb3.GPBoundedDQN, 64, device, compile=compile))
    pairs = [(f"GP {mode}", plain) for mode in MODES for plain in (f"DQN {mode}", "SB3 DQN")]
    small = cartpole(sb3.GPBoundedDQN, 64, device, gp_kwargs={"capacity": 64}, compile=True)
    contenders["small GP compiled"] = updates(small)
    return contenders, UPDATES, [*pairs, ("small GP compiled", "DQN compiled")]


def gp_learning(device: str) -> Row:
    """Whole ``learn`` calls, where the GP also takes in rewards: milliseconds per update and two steps."""
    contenders: Contenders = {}
    for mode, compile in MODES.items():
        for name, algorithm in {"DQN": sb3.DQN, "GP": sb3.GPBoundedDQN}.items():
            model = cartpole(algorithm, 64, device, train_freq=2, compile=compile).learn(1200)
            contenders[f"{name} {mode}"] = partial(model.learn, 512, reset_num_timesteps=False)
    return contenders, 256, [(f"GP {mode}", f"DQN {mode}") for mode in MODES]


def option_critic(device: str) -> Row:
    """Whole ``learn`` calls: milliseconds per rollout of 8 steps in 16 environments."""
    makers = {mode: partial(sb3.OptionCritic, compile=compile) for mode, compile in MODES.items()}
    contenders: Contenders = {}
    for name, make in {"SB3 A2C": stable_baselines3.A2C, **makers}.items():
        model = make("MlpPolicy", make_vec_env("CartPole-v1", 16), n_steps=8, seed=0, device=device)
        contenders[name] = partial(model.learn(128 * 110).learn, 128 * UPDATES, reset_num_timesteps=False)
    return contenders, UPDATES, [("SB3 A2C", mode) for mode in MODES]


def pearl(device: str) -> Row:
    """PEARL's defaults: 16 tasks x 16 rows, 40 rows of context each, and 128 x 128 networks."""
    make = partial(gym.make, "rl_plugins/Point-v0")
    tasks = make().unwrapped.sample_tasks(80, 0)
    contenders: Contenders = {}
    for mode, compile in MODES.items():
        common = {"seed": 0, "device": device, "compile": compile}
        meta = sb3.PEARL("MlpPolicy", make_vec_env(make, 8), tasks, **common)
        plain = sb3.SAC("MlpPolicy", make(), batch_size=256, policy_kwargs={"net_arch": [128, 128]}, **common)
        contenders |= {f"PEARL {mode}": updates(meta, 1200), f"SAC {mode}": updates(plain, 102)}
    layers = [x for x in meta.policy.encoder.modules() if isinstance(x, torch.nn.Linear)]
    network = torch.nn.Sequential(*(x for layer in layers for x in (layer, torch.nn.ReLU())))
    context = torch.randn(16 * 40, layers[0].in_features, device=device)
    weights = list(network.parameters())
    contenders["encoder"] = repeat(lambda: torch.autograd.grad(network(context).sum(), weights), UPDATES)
    pairs = [(f"PEARL {mode}", f"SAC {mode}") for mode in MODES]
    return contenders, UPDATES, pairs


ROWS = {
    "ensemble": ensemble,
    "gp": gp_bounds,
    "gp-learn": gp_learning,
    "option-critic": option_critic,
    "pearl": pearl,
}


def main(options: Options) -> None:
    for row in options.chosen(ROWS):
        contenders, units, pairs = ROWS[row](options.device)
        print_milliseconds(row, interleave(contenders, units, options.rounds), *pairs)
