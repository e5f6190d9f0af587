"""Gymnasium tasks, registered as ``rl_plugins/<Name>-v0``."""

import gymnasium

from rl_plugins.envs.deep_sea import DeepSea
from rl_plugins.envs.four_rooms import FourRooms
from rl_plugins.envs.hazard_grid import HazardGrid
from rl_plugins.envs.recommender import Recommender

__all__ = ["DeepSea", "FourRooms", "HazardGrid", "Recommender"]

gymnasium.register("rl_plugins/FourRooms-v0", "rl_plugins.envs:FourRooms", max_episode_steps=1000)
gymnasium.register("rl_plugins/DeepSea-v0", "rl_plugins.envs:DeepSea")
gymnasium.register("rl_plugins/HazardGrid-v0", "rl_plugins.envs:HazardGrid", max_episode_steps=40)
gymnasium.register("rl_plugins/Recommender-v0", "rl_plugins.envs:Recommender")
