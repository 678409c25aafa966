"""Rejax's side of a job. Its CartPole is gymnax's, and XLA compiles it with the training."""

import jax
import rejax
from job import Job, Recorder

BATCHES_PER_CALL = 16

if __name__ == "__main__":
    job = Job.given()
    algorithm = rejax.PPO.create(
        env=job.env,
        agent_kwargs={"activation": "tanh"},
        num_envs=job.envs,
        num_steps=job.rollout,
        num_minibatches=job.batch // job.minibatch,
        num_epochs=job.epochs,
        learning_rate=job.lr,
        max_grad_norm=0.5,
        gamma=job.gamma,
        gae_lambda=job.gae_lambda,
        clip_eps=job.clip,
        ent_coef=job.entropy,
    )

    @jax.jit
    def train(state: object) -> object:
        """The loop within `algorithm.train`, which cannot be timed as it goes."""
        return jax.lax.fori_loop(
            0, BATCHES_PER_CALL, lambda _, state: algorithm.train_iteration(state), state
        )

    recorder, state = Recorder(job), algorithm.init_state(jax.random.PRNGKey(job.seed))
    while True:
        state = train(state)
        recorder.trained(int(state.global_step))
