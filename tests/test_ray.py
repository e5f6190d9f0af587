"""The Ray example, on a Ray that the test starts and stops."""

import ipaddress
import os
from copy import deepcopy
from pathlib import Path

import ray
import torch

from examples import ray_torchrl
from rl_plugins.modules import OptionCriticActor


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
    runs, collect = [], ray_torchrl.collect

    def watched(make_env, policy, steps):
        runs.append([])
        for batch in collect(make_env, policy, steps):
            assert_ray_stays_on_this_machine()
            runs[-1].append((batch.clone(), deepcopy(policy)))
            yield batch

    monkeypatch.setattr(ray_torchrl, "collect", watched)
    monkeypatch.setattr(ray_torchrl, "FRAMES", 40)  # five steps each, so that episodes span batches
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # to be ignored
    ray_torchrl.main(steps=160, compile=False)
    assert not ray.is_initialized() and "treasure" in capsys.readouterr().out

    options, members = (torch.cat([batch for batch, _ in run], -1) for run in runs)
    assert options.shape == (2, 4, 20) and not options["observation"][0].equal(options["observation"][1])
    continuing = ~options["is_init"][..., 1:, 0]
    assert options["previous_option"][..., 1:][continuing].equal(options["option"][..., :-1][continuing])
    changed = members["member"][..., 1:] != members["member"][..., :-1]
    assert changed.any() and members["is_init"][..., 1:, 0][changed].all()
    assert not members["is_init"][..., 5, 0].any()

    for batch, policy in (step for run in runs for step in run):
        if isinstance(policy, OptionCriticActor):
            log_probs = policy.network(batch.select("observation"))["action_logits"].log_softmax(-1)
            chosen = torch.nn.functional.one_hot(batch["option"], 4).unsqueeze(-1) * batch[
                "action"
            ].unsqueeze(-2)
            torch.testing.assert_close(batch["action_log_prob"], (log_probs * chosen).sum((-1, -2)))
            assert (batch["option_epsilon"] == policy.epsilon).all()
        else:
            expected = policy[0](batch.select("observation"))["action_value"]
            torch.testing.assert_close(batch["action_value"], expected, atol=1e-4, rtol=1e-4)
