#!/usr/bin/env bash
# Settings by seeds as one job array. Run it again to submit the trials that have not finished.
asyncrl train --multirun algo=sac env=halfcheetah run.dir="$HOME/runs/sac-sweep" \
    algo.lr=3e-4,1e-3 'seed=range(5)' \
    launcher=slurm slurm.cpus=2 slurm.max_parallel=4 \
    "$@"
