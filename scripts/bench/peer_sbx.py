"""SBX's side of a job. XLA uses every core."""

import sbx
import torch
from job import Job
from peer_sb3 import Record, make_envs, settings

if __name__ == "__main__":
    job = Job.given()
    torch.set_num_threads(1)  # It only holds the buffers, and its idle threads would spin.
    if job.algorithm == "sac":  # Its defaults are two 256x256 critics and a policy delay of 1.
        algorithm, policy = sbx.SAC, {}
    else:
        algorithm, policy = sbx.PPO, {"ortho_init": True}
    model = algorithm("MlpPolicy", make_envs(job), policy_kwargs=policy, **settings(job))
    model.learn(job.steps, Record(job))
