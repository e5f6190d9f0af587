"""The Ray example, on a Ray that the test starts and stops."""

import ipaddress
import os
from pathlib import Path

import ray
import torch
from torchrl.collectors import Collector

from examples import ray_torchrl
from rl_plugins import recipes


def assert_ray_stays_on_this_machine():
    import psutil  # Ray puts its own copy on the path

    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = []
    for process in processes:
        try:
            sockets += process.net_connections()
        except psutil.NoSuchProcess:  # an idle worker has left
            continue
    addresses = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses and all((getattr(x, "ipv4_mapped", None) or x).is_loopback for x in addresses), addresses
    assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists()


def test_workers_get_new_weights_and_keep_each_episodes_state(monkeypatch, capsys):
    runs, learn_from = {}, recipes.Recipe.learn_from

    def watched(recipe, batch):
        if type(recipe) not in runs:
            assert_ray_stays_on_this_machine()
        runs.setdefault(type(recipe), []).append(batch.clone())
        own = recipe.policy.state_dict()
        for worker in collectors[-1].state_dict():
            assert all(x.equal(own[name]) for name, x in worker["policy_state_dict"].items())
        learn_from(recipe, batch)

    def kept(*args, **kwargs):
        collectors.append(Collector(*args, **kwargs))
        return collectors[-1]

    collectors = []
    monkeypatch.setattr(recipes.Recipe, "learn_from", watched)
    monkeypatch.setattr(ray_torchrl, "Collector", kept)
    monkeypatch.setattr(ray_torchrl, "FRAMES", 40)  # five steps each, so that episodes span batches
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # to be ignored
    ray_torchrl.main(steps=160, compile=False)
    assert not ray.is_initialized() and "treasure" in capsys.readouterr().out

    options, members = (torch.cat(run, -1) for run in runs.values())
    assert options.shape == (2, 4, 20) and not options["observation"][0].equal(options["observation"][1])
    continuing = ~options["is_init"][..., 1:, 0]
    assert options["previous_option"][..., 1:][continuing].equal(options["option"][..., :-1][continuing])
    assert options["option_epsilon"][..., 0].min() > options["option_epsilon"][..., -1].max()
    followed = members["next", "member"]
    changed = followed[..., 1:] != followed[..., :-1]
    assert changed.any() and members["is_init"][..., 1:, 0][changed].all()
    assert not members["is_init"][..., 5, 0].any()
