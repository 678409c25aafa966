"""Composes a run's settings from files and overrides, and checks them."""
