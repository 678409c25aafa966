"""Composes a run's settings, checks them, and plans the run."""
