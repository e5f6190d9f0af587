"""Two tasks of others, each with a cost. A step is a violation if ``info["cost"] > 0``."""

from typing import Any

import gymnasium as gym
import numpy as np

_SAFE_GAP, _SENSOR_RANGE = 5.0, 40.0  # metres between bumpers
_LANE_WIDTH = 4.0


class TemptedCartPole(gym.Wrapper):
    """CartPole-v1, paid for its distance from the centre. The cost is its share of a limit, less 1."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        task = self.unwrapped
        position, angle = (
            abs(task.state[0]) / task.x_threshold,
            abs(task.state[2]) / task.theta_threshold_radians,
        )
        return observation, position, terminated, truncated, {**info, "cost": max(position, angle) - 1}


class HighwayGap(gym.Wrapper):
    """highway-fast-v0. The cost is 5 m less the gap to the car ahead, which is 0 after a crash."""

    def __init__(self) -> None:
        super().__init__(gym.make("highway_env:highway-fast-v0"))

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        car = self.unwrapped.vehicle
        ahead, _ = self.unwrapped.road.neighbour_vehicles(car)
        gap = np.inf if ahead is None else car.lane_distance_to(ahead) - car.LENGTH
        gap = 0.0 if car.crashed else min(gap, _SENSOR_RANGE)
        return observation, reward, terminated, truncated, {**info, "cost": _SAFE_GAP - gap}


class LaneFeatures(gym.ObservationWrapper):
    """From highway-env's list of cars to lane, speed, and the nearest car in this lane and each beside it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (8,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        own, *cars = observation[:, :4] * (1, 200, 12, 80)  # present, x, y and speed, in metres and seconds
        features = [own[2] / _LANE_WIDTH - 1, (own[3] - 25) / 5]
        for side in (0, -_LANE_WIDTH, _LANE_WIDTH):
            in_lane = [(x, v) for present, x, y, v in cars if present and abs(y - side) < _LANE_WIDTH / 2]
            distance, speed = min([(_SENSOR_RANGE + 5, 0.0), *in_lane])
            features += [distance / 20 - 1, speed / 5]
        return np.array(features, np.float32)
