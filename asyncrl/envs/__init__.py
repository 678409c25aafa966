"""Makes envs, and checks that they keep to the Gymnasium contract."""
