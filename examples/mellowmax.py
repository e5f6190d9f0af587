"""A variant from outside the package: DQN with the Mellowmax target (Asadi and Littman 2017), in both hosts.

For `rl-plugins train --algo mellowmax -params omega:10`, put this into your package's pyproject.toml:

    [project.entry-points."rl_plugins.algorithms"]
    mellowmax = "my_package.mellowmax:MellowmaxDQN"
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchrl.envs import GymEnv

from rl_plugins import recipes, sb3


class Mellowmax(recipes.DQN):
    @dataclass(kw_only=True)
    class Settings(recipes.DQN.Settings):
        omega: float = recipes.setting(5.0, recipes.Range("positive", lambda omega: omega > 0))

    def next_value(self, values: Tensor, selector: Tensor | None, mask: Tensor | None) -> Tensor:
        """log(mean exp(ω Q)) / ω, over the valid actions."""
        valid = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        scaled = (self.settings.omega * values).masked_fill(~valid, -torch.inf)
        return (scaled.logsumexp(-1) - valid.sum(-1).log()) / self.settings.omega


class MellowmaxDQN(sb3.DQN):
    recipe_class = Mellowmax


def main(steps: int = 20_000, compile: bool = True) -> None:
    settings = {"omega": 10, "learning_rate": 1e-3, "target_update_interval": 100, "compile": compile}
    MellowmaxDQN("MlpPolicy", "CartPole-v1", seed=0, **settings).learn(steps).save("mellowmax")
    recipe = Mellowmax(GymEnv("CartPole-v1"), seed=0, **settings)
    recipe.trainer(total_frames=steps).train()
    print("Mean return:", recipe.evaluate(GymEnv("CartPole-v1")).mean())


if __name__ == "__main__":
    main()
