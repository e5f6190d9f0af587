"""Telling a constructor's default from the same number given by the user."""


class Default(float):
    """A default that another setting, or another way of training, may replace. The user's number is kept."""
