"""Beliefs about a task."""
