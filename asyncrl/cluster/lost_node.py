"""A batch script runs this when one of its tasks has died. Exit code 0 starts them all again.

python -m asyncrl.cluster.lost_node KIND RUN [RUN ...]
"""

import os
import sys

from asyncrl.errors import PartFailed
from asyncrl.launch import slurm
from asyncrl.runs import Run, jobs
from asyncrl.runs.faults import Faults
from asyncrl.runs.folder import mark_failed, saving


def repair(run: Run, kind: str) -> bool:
    if kind == "run":
        with saving(run.dir):
            pass
    job = slurm.own_job()
    ended = run.summary["status"] in ("finished", "failed")
    if ended or not slurm.is_running():
        return False
    message = f"A task of job {job} died. If nobody killed it, the job may have too little memory."
    try:
        faults = Faults(run.dir, run.config["faults"]["restarts"], job)
        faults.spend("a node", message, "The job's tasks start again.")
    except PartFailed as spent:
        print(spent, flush=True)
        if kind == "run":
            mark_failed(run.dir, run.summary, spent)
        else:
            slurm.cancel(jobs.ids(run.dir)[0])  # Its learner would wait for ever.
        return False
    return True


if __name__ == "__main__":
    folders, task = sys.argv[2:], int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    sys.exit(not repair(Run(folders[task]), sys.argv[1]))
