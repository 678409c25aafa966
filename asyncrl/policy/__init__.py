"""Loads, evaluates, records and exports a trained policy."""
