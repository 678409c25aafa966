"""A job's envs with random actions and no learner, which no side can be faster than."""

import itertools

import gymnasium
import numpy as np
from job import Job, Recorder

from asyncrl import cpu


def step_pool(job: Job, recorder: Recorder) -> None:
    """Half of the envs are taken at a time, so that the threads never wait for the slowest."""
    import envpool

    half, threads = job.envs // 2, min(job.envs, cpu.cores())
    pool = envpool.make_gymnasium(job.env, num_envs=job.envs, batch_size=half, num_threads=threads)
    random, choices = np.random.default_rng(job.seed), pool.action_space.n
    pool.async_reset()
    for steps in itertools.count(half, half):
        pool.send(random.integers(choices, size=half), pool.recv()[-1]["env_id"])
        recorder.trained(steps)


def step_one(job: Job, recorder: Recorder) -> None:
    env = gymnasium.make(job.env)
    actions = [env.action_space.sample() for _ in range(1000)]
    env.reset(seed=job.seed)
    for steps, action in enumerate(itertools.cycle(actions), 1):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        recorder.trained(steps)


if __name__ == "__main__":
    job = Job.given()
    (step_pool if job.envpool else step_one)(job, Recorder(job))
