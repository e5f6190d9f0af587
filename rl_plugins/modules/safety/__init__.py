"""Judging which actions are safe, and keeping to them."""
