#!/usr/bin/env bash
# One run on two nodes with a learner on each. Copy it, and add slurm.dry_run=true to see the job.
asyncrl train algo=ppo env=pong run.dir="$HOME/runs/pong" \
    actors.processes=14 learners.count=2 \
    launcher=slurm slurm.nodes=2 slurm.gpus=1 slurm.cpus=8 slurm.memory_gb=32 slurm.minutes=240 \
    "$@"
