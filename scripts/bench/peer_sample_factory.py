"""Sample Factory's side of a job: serial with no workers, and asynchronous with some."""

from typing import Any

import gymnasium
import numpy as np
import torch
from job import Job, Recorder
from sample_factory.algo.utils.misc import EPISODIC, LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


class Batched(gymnasium.Env):
    """A vector env as one env of many agents, which is what its fastest sampler takes."""

    is_multiagent = True

    def __init__(self, name: str, cfg: Any, place: Any, render_mode: None = None) -> None:
        self.num_agents, self._pooled = cfg.env_agents, cfg.envpool
        self._seed = (cfg.seed * 100 + (place.env_id if place else 0)) * self.num_agents
        if self._pooled:
            import envpool

            self._envs = envpool.make_gymnasium(name, num_envs=self.num_agents, seed=self._seed)
            self.observation_space = self._envs.observation_space
            self.action_space = self._envs.action_space
        else:
            self._envs = gymnasium.make_vec(name, self.num_agents, "sync")
            self.observation_space = self._envs.single_observation_space
            self.action_space = self._envs.single_action_space

    def reset(self, **_: Any) -> tuple:
        return self._envs.reset() if self._pooled else self._envs.reset(seed=self._seed)

    def step(self, actions: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, _ = self._envs.step(actions)
        if self._pooled and len(ended := np.flatnonzero(terminated | truncated)):
            obs[ended] = self._envs.reset(ended)[0]
        return obs, reward, terminated, truncated, {}


def settings(job: Job) -> dict[str, Any]:
    splits = 2 if job.workers else 1
    return {
        "train_dir": job.folder,
        "seed": job.seed,
        "device": "gpu" if job.device == "cuda" else "cpu",
        "train_for_env_steps": job.steps,
        "serial_mode": not job.workers,
        "async_rl": bool(job.workers),
        "batched_sampling": True,
        "num_workers": max(job.workers, 1),
        "num_envs_per_worker": splits,
        "worker_num_splits": splits,
        "env_agents": job.envs // max(job.workers, 1) // splits,
        "envpool": job.envpool,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "rollout": job.rollout,
        "batch_size": job.minibatch,
        "num_batches_per_epoch": job.batch // job.minibatch,
        "num_epochs": job.epochs,
        "learning_rate": job.lr,
        "lr_schedule": "linear_decay" if job.anneal_lr else "constant",
        "gamma": job.gamma,
        "gae_lambda": job.gae_lambda,
        "ppo_clip_ratio": job.clip,
        "exploration_loss_coeff": job.entropy,
        "max_grad_norm": 0.5,
        "value_bootstrap": True,
        "use_rnn": False,
        "encoder_mlp_layers": [64, 64],
        "encoder_conv_architecture": "convnet_atari",
        "nonlinearity": "relu" if job.atari else "tanh",
        "actor_critic_share_weights": job.atari,
        "obs_scale": 255.0 if job.atari else 1.0,
        "normalize_input": not job.atari,
    }


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    register_env(job.env, Batched)
    arguments = [f"--env={job.env}"]
    parser, _ = parse_sf_args(arguments)
    parser.set_defaults(**settings(job))
    _, runner = make_runner(parse_full_cfg(parser, arguments))
    recorder = Recorder(job)
    runner.register_episodic_stats_handler(
        lambda _, message, __: recorder.returns.extend(np.ravel(message[EPISODIC]["reward"]))
    )
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(
        lambda _, message, __: recorder.trained(message[LEARNER_ENV_STEPS])
    )
    runner.init()
    runner.run()


if __name__ == "__main__":
    main(Job.given())
