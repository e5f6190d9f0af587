"""Score fashion items from a real log of recommendations and clicks, with no environment.

The data is the sample of the Open Bandit Dataset in the ``obp`` package: Saito, Aihara, Matsutani and Narita
(2021), from ZOZOTOWN. Get it with ``pip install --no-deps obp``. These 10,000 rows hold a few dozen
clicks, which is too few to say that one agent is better than another.
"""

from importlib.metadata import distribution

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rl_plugins.sb3 import BootstrappedDQN


def main(steps: int = 2000, compile: bool = False, rows: int = 10_000) -> None:
    folder = distribution("obp").locate_file("obp/dataset/obd/random/men")
    shown, catalogue = (pd.read_csv(folder / name, nrows=rows) for name in ("men.csv", "item_context.csv"))
    users, items = (
        torch.tensor(pd.get_dummies(table.filter(like=name)).to_numpy(np.float32))
        for table, name in ((shown, "user_feature"), (catalogue, "item_feature"))
    )
    n, n_items = len(users), len(items)
    seen = {"user": users, "items": items.expand(n, -1, -1), "available": torch.ones(n, n_items)}
    outcome = {"reward": torch.tensor(shown["click"]), "terminated": torch.ones(n, dtype=torch.bool)}
    log = TensorDict({**seen, "action": torch.tensor(shown["item_id"]), "next": seen | outcome}, [n])

    observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, x.shape[1:]) for key, x in seen.items()}
    )
    model = BootstrappedDQN(
        "MultiInputPolicy",
        (observation_space, spaces.Discrete(n_items)),
        candidate_key="items",
        action_mask_key="available",
        n_members=5,
        buffer_size=n,
        seed=0,
        compile=compile,
    )
    # The items were shown at random, so all were tried, and pessimism would only bias the expected clicks.
    model.learn_offline(log, steps, pessimism=0, progress_bar=True)

    print(f"The log has {shown['click'].sum()} clicks in {n} rows: too few to rank items or agents.")
    slate = {"user": users[0].numpy(), "items": items[:5].numpy(), "available": np.ones(5)}
    mean, std = model.q_mean_std(slate)
    for item in range(5):
        print(f"Item {item}: the first user's expected clicks are {mean[0, item]:.3f} ± {std[0, item]:.3f}")
    print("Of these five, the members vote for item", model.predict(slate, deterministic=True)[0])


if __name__ == "__main__":
    main()
