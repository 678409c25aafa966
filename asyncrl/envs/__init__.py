"""Making envs, and holding them to the Gymnasium contract."""
