"""The side of OpenSpiel's Python AlphaZero, which is its own training program, with no evaluators.

Its actors are processes that import this file again, so the work is behind the guard.
"""

from typing import Any

from job import Job, Recorder
from open_spiel.python.algorithms.alpha_zero import alpha_zero
from open_spiel.python.utils import data_logger

MOVES_PER_ROUND = 256
"""A round must be short enough to time. Its actors load the new weights after each one."""


def settings(job: Job) -> alpha_zero.Config:
    """Those of its own example, but for the job's game, network, search and updates."""
    return alpha_zero.Config(
        game=job.env,
        path=job.folder,
        learning_rate=job.lr,
        weight_decay=1e-4,
        decouple_weight_decay=False,
        train_batch_size=job.minibatch,
        replay_buffer_size=MOVES_PER_ROUND * job.epochs,
        replay_buffer_reuse=job.epochs,
        max_steps=0,
        checkpoint_freq=25,
        actors=job.workers,
        evaluators=0,
        evaluation_window=50,
        eval_levels=7,
        uct_c=1.41,
        max_simulations=job.simulations,
        policy_alpha=1.0,
        policy_epsilon=0.25,
        temperature=1,
        temperature_drop=10,
        nn_model="mlp",
        nn_width=256,
        nn_depth=1,
        observation_shape=None,
        output_size=None,
        verbose=False,
        quiet=True,
        nn_api_version="nnx",  # Its forward pass is three times as fast as that of "linen".
    )


if __name__ == "__main__":
    job = Job.given()
    recorder = Recorder(job)

    def record(_: object, row: dict[str, Any]) -> None:
        """Its learner logs a row after each round of updates."""
        recorder.trained(int(row["total_states"]))

    data_logger.DataLoggerJsonLines.write = record
    alpha_zero.alpha_zero(settings(job))
