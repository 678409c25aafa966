"""One run: wires its parts, drives the learner, checkpoints and logs."""
