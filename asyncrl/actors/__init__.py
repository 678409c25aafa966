"""The machinery that runs Loops."""
