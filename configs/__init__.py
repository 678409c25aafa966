"""The Hydra config groups that ship with asyncrl."""
