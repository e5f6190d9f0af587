"""``rl-plugins enjoy``, ``video`` and ``export``: what is made of a trained run."""

import argparse
import itertools
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from rich.progress import track
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from rl_plugins._util.files import atomic_write
from rl_plugins.zoo.algorithms import ALGORITHMS
from rl_plugins.zoo.errors import UsageError
from rl_plugins.zoo.flags import add_run_choice, enjoy_parser
from rl_plugins.zoo.playing import open_trained
from rl_plugins.zoo.tasks import adapts
from rl_plugins.zoo.training import set_up_process

_USUAL_FPS = 30


def enjoy(flags: list[str]) -> None:
    given = enjoy_parser().parse_args(flags)
    set_up_process(given)
    options = {
        "n_envs": given.n_envs,
        "log_dir": given.reward_log or None,
        "should_render": not given.no_render,
    }
    trained = open_trained(given, given.seed, given.device, given.env_kwargs or {}, **options)
    explores = ExperimentManager.is_atari(given.env) or ExperimentManager.is_minigrid(given.env)
    is_stochastic = given.stochastic or (explores and not given.deterministic)
    unit = 1.0
    if given.norm_reward and (normalizer := unwrap_vec_normalize(trained.env)) is not None:
        unit = float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
    episodes = []
    with closing(trained.env) as env, closing(trained.play(not is_stochastic, given.seed)) as steps:
        outcomes = itertools.islice(steps, 1, given.n_timesteps + 1)
        with suppress(KeyboardInterrupt):
            for infos in track(outcomes, "Playing", given.n_timesteps) if given.progress else outcomes:
                if not given.no_render:
                    env.render("human")
                # The Monitor's figures are of whole games, and before any wrapper changes the rewards.
                for info in (info for info in infos if "episode" in info):
                    episodes.append(
                        (info["episode"]["r"] / unit, info["episode"]["l"], info.get("is_success"))
                    )
                    if given.verbose:
                        print("Episode reward: {:.2f}, length: {}".format(*episodes[-1]))
    if given.verbose and episodes:
        returns, lengths, successes = zip(*episodes, strict=True)
        if known := [x for x in successes if x is not None]:
            print(f"Success rate: {np.mean(known):.2%}")
        print(f"{len(episodes)} Episodes")
        print(f"Mean reward: {np.mean(returns):.2f} +/- {np.std(returns):.2f}")
        print(f"Mean episode length: {np.mean(lengths):.2f} +/- {np.std(lengths):.2f}")


def _parser(command: str, suffixes: tuple[str, ...]) -> argparse.ArgumentParser:
    def output(text: str) -> Path:
        if (path := Path(text)).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"the name must end in {' or '.join(suffixes)}")
        return path

    parser = argparse.ArgumentParser(f"rl-plugins {command}", allow_abbrev=False)
    parser.add_argument("--algo", required=True, choices=ALGORITHMS)
    parser.add_argument("--env", required=True)
    add_run_choice(parser)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    parser.add_argument(
        "-o", "--output", type=output, help=f"{' or '.join(suffixes)}; by default, in the run's folder"
    )
    return parser


def video(flags: list[str]) -> None:
    parser = _parser("video", (".mp4", ".gif"))
    parser.add_argument("-n", "--n-timesteps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stochastic", action="store_true")
    given = parser.parse_args(flags)
    if given.n_timesteps < 1:
        parser.error("--n-timesteps must be at least 1")
    trained = open_trained(given, given.seed, "cpu", {"render_mode": "rgb_array"}, should_render=False)
    path = given.output or trained.folder / "video.mp4"
    with closing(trained.env) as env, tempfile.TemporaryDirectory() as scratch:
        (metadata,) = env.get_attr("metadata")
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise UsageError(f"{given.env} does not draw frames: it needs the render mode 'rgb_array'.")
        fps, film = metadata.get("render_fps", _USUAL_FPS), Path(scratch, f"film{path.suffix.lower()}")
        pace = (
            {"duration": 1000 / fps, "loop": 0}
            if film.suffix == ".gif"
            else {"fps": fps, "macro_block_size": 2}
        )
        steps = trained.play(not given.stochastic, given.seed)
        with (
            imageio.get_writer(film, mode="I", **pace) as writer,
            closing(steps),
        ):  # ffmpeg needs a named file
            for _ in itertools.islice(steps, given.n_timesteps):
                writer.append_data(np.asarray(env.render()))
        with film.open("rb") as source, atomic_write(path) as target:
            shutil.copyfileobj(source, target)
    print(f"Wrote {path}")


def export(flags: list[str]) -> None:
    given = _parser("export", (".onnx", ".pt2")).parse_args(flags)
    trained = open_trained(given, 0, "cpu", {}, should_render=False)
    path = given.output or trained.folder / "policy.pt2"
    with closing(trained.env) as env:
        policy, example = trained.model.export(), env.observation_space.sample()
    parts: dict[Path, Any] = {path: policy}
    if adapts(type(trained.model)):
        parts[path.with_stem(f"{path.stem}_observer")] = policy.observer()
    for file, part in parts.items():
        if file.suffix.lower() == ".pt2":
            part.save(file, example)
        else:
            try:
                part.to_onnx(file, example)
            except ModuleNotFoundError as error:
                raise UsageError(f"{error}. ONNX needs: pip install 'rl-plugins[onnx]'") from error
        print(f"Wrote {file}")
