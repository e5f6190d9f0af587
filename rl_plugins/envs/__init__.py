"""Gymnasium tasks, registered as ``rl_plugins/<Name>-v0``."""

import gymnasium

from rl_plugins._util.six_values import CostInInfo
from rl_plugins.envs.cheetah import CheetahDirection, CheetahVelocity
from rl_plugins.envs.deep_sea import DeepSea
from rl_plugins.envs.env_family import EnvFamily
from rl_plugins.envs.four_rooms import FourRooms
from rl_plugins.envs.hazard_grid import HazardGrid
from rl_plugins.envs.heated_tank import HeatedTank, TankController
from rl_plugins.envs.ml1 import ML1
from rl_plugins.envs.point import DiscretePoint, Point, RotatedPoint, SparsePoint
from rl_plugins.envs.recommender import Recommender
from rl_plugins.envs.task_cycle import TaskCycle
from rl_plugins.envs.warehouse import Warehouse, WarehouseController

__all__ = [
    "ML1",
    "CheetahDirection",
    "CheetahVelocity",
    "CostInInfo",
    "DeepSea",
    "DiscretePoint",
    "EnvFamily",
    "FourRooms",
    "HazardGrid",
    "HeatedTank",
    "Point",
    "Recommender",
    "RotatedPoint",
    "SparsePoint",
    "TankController",
    "TaskCycle",
    "Warehouse",
    "WarehouseController",
]

gymnasium.register("rl_plugins/FourRooms-v0", "rl_plugins.envs:FourRooms", max_episode_steps=1000)
gymnasium.register("rl_plugins/DeepSea-v0", "rl_plugins.envs:DeepSea")
gymnasium.register("rl_plugins/HazardGrid-v0", "rl_plugins.envs:HazardGrid", max_episode_steps=40)
gymnasium.register("rl_plugins/Recommender-v0", "rl_plugins.envs:Recommender")
gymnasium.register("rl_plugins/HeatedTank-v0", "rl_plugins.envs:HeatedTank", max_episode_steps=40)
gymnasium.register("rl_plugins/Warehouse-v0", "rl_plugins.envs:Warehouse", max_episode_steps=42)
gymnasium.register("rl_plugins/ML1-v0", "rl_plugins.envs:ML1")
for _name in ("Point", "SparsePoint", "DiscretePoint", "RotatedPoint"):
    gymnasium.register(f"rl_plugins/{_name}-v0", f"rl_plugins.envs:{_name}", max_episode_steps=20)
for _name in ("CheetahVelocity", "CheetahDirection"):
    gymnasium.register(f"rl_plugins/{_name}-v0", f"rl_plugins.envs:{_name}", max_episode_steps=200)
