"""One run on several machines: SLURM submission, rendezvous and joining."""
