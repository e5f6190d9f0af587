"""Gaussian processes over rewards and costs."""
