#!/usr/bin/env bash
# The learner, the model server and replay on a GPU node, and the actors on a CPU partition.
asyncrl train algo=dqn env=pong run.dir="$HOME/runs/apex" \
    actors.processes=32 replay.server=true replay.save=true \
    launcher=slurm slurm.partition=gpu slurm.gpus=1 slurm.actor_partition=cpu slurm.actor_nodes=2 \
    "$@"
