"""RLtools' side of a job. It compiles its C++ for these settings, and calls the Python env."""

import gymnasium
import numpy as np
import rltools
from job import Job, Recorder


def make_env() -> gymnasium.Env:
    """RLtools insists on actions in [-1, 1]. A wrapper that scaled them would slow its steps.

    So the env only declares those bounds. RLtools does not clip, and Pendulum clips to its own.
    """
    env = gymnasium.make(job.env)
    env.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape, np.float32)
    return env


if __name__ == "__main__":
    job = Job.given()
    trainer = rltools.PPO(
        make_env,
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=job.steps,
        N_ENVIRONMENTS=job.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=job.rollout,
        BATCH_SIZE=job.minibatch,
        N_EPOCHS=job.epochs,
        ACTOR_ACTIVATION_FUNCTION="TANH",
        CRITIC_ACTIVATION_FUNCTION="TANH",
        GAMMA=job.gamma,
        LAMBDA=job.gae_lambda,
        EPSILON_CLIP=job.clip,
        ACTION_ENTROPY_COEFFICIENT=job.entropy,
        OPTIMIZER_ALPHA=job.lr,
    ).State(job.seed)
    recorder, steps = Recorder(job), 0
    while True:
        trainer.step()
        recorder.trained(steps := steps + job.batch)
