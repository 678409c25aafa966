"""Checks the settings of a run against its env and its machine, and decides each `auto`."""
