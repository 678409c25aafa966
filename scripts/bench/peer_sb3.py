"""Stable-Baselines3's side of a job."""

from typing import Any

import torch
from bench_envs import SlowCartPole
from job import Job, Recorder
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack


class Record(BaseCallback):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.recorder = Recorder(job)

    def _on_rollout_start(self) -> None:
        self.recorder.returns.extend(episode["r"] for episode in self.model.ep_info_buffer)
        self.model.ep_info_buffer.clear()
        self.recorder.trained(self.model.num_timesteps)

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


def make_envs(job: Job) -> VecEnv:
    if job.envpool:
        from peer_sb3_envpool import pool_env  # Here, so that `ppo-solve` does not pay for it.

        return pool_env(job.env, job.envs, job.seed)
    processes = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    options = processes if job.workers else {}
    if job.atari:
        return VecFrameStack(make_atari_env(job.env, job.envs, job.seed, **options), 4)
    return make_vec_env(SlowCartPole if job.env == "slow" else job.env, job.envs, **options)


def settings(job: Job) -> dict[str, Any]:
    """The arguments of an algorithm, which SBX and sb3-contrib take too."""
    shared = {"batch_size": job.minibatch, "seed": job.seed, "device": job.device}
    if job.algorithm == "sac":  # Its defaults are 256x256 networks and one update for each step.
        return shared | {"learning_starts": job.learning_starts}
    return shared | {
        "n_steps": job.rollout,
        "n_epochs": job.epochs,
        "learning_rate": (lambda left: job.lr * max(left, 0)) if job.anneal_lr else job.lr,
        "clip_range": (lambda left: job.clip * max(left, 0)) if job.anneal_clip else job.clip,
        "gamma": job.gamma,
        "gae_lambda": job.gae_lambda,
        "ent_coef": job.entropy,
    }


if __name__ == "__main__":
    job = Job.given()
    torch.set_num_threads(job.threads)
    algorithm = SAC if job.algorithm == "sac" else PPO
    model = algorithm("CnnPolicy" if job.atari else "MlpPolicy", make_envs(job), **settings(job))
    model.learn(job.steps, Record(job))
