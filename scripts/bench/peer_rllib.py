"""RLlib's side of a job, on its new API stack."""

from typing import Any

import gymnasium
import ray
import torch
from job import EPISODES, Job, Recorder
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env


def atari(name: str) -> gymnasium.Env:
    from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

    return wrap_atari_for_new_api_stack(gymnasium.make(name), dim=84, framestack=4)


def ppo(job: Job) -> Any:
    if job.atari:
        nature = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
        model = DefaultModelConfig(
            conv_filters=nature, head_fcnet_hiddens=[512], vf_share_layers=True
        )
    else:
        model = DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False)
    config = PPOConfig().rl_module(model_config=model)
    return config.training(
        train_batch_size_per_learner=job.batch,
        minibatch_size=job.minibatch,
        num_epochs=job.epochs,
        lr=[[0, job.lr], [job.steps, 0.0]] if job.anneal_lr else job.lr,
        gamma=job.gamma,
        lambda_=job.gae_lambda,
        clip_param=job.clip,
        entropy_coeff=job.entropy,
        use_kl_loss=False,
        vf_clip_param=float("inf"),
        vf_loss_coeff=0.5,
    )


def sac(job: Job) -> Any:
    config = SACConfig().rl_module(
        model_config=DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu")
    )
    return config.training(
        train_batch_size_per_learner=job.minibatch,
        training_intensity=job.minibatch,  # Samples trained on for each env step.
        actor_lr=job.lr,
        num_steps_sampled_before_learning_starts=job.learning_starts,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 1_000_000},
    )


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    if job.workers:
        ray.init(_node_ip_address="127.0.0.1", num_cpus=job.workers + 1, include_dashboard=False)
    register_env("atari", lambda _: atari(job.env))
    algorithm = (
        (ppo if job.algorithm == "ppo" else sac)(job)
        .environment("atari" if job.atari else job.env)
        .env_runners(
            num_env_runners=job.workers,
            num_envs_per_env_runner=job.envs // max(job.workers, 1),
            rollout_fragment_length=job.rollout,
        )
        .reporting(
            metrics_num_episodes_for_smoothing=EPISODES,
            min_time_s_per_iteration=0,
            min_sample_timesteps_per_iteration=0 if job.algorithm == "ppo" else 10,
        )
        .debugging(seed=job.seed)
        .build_algo()
    )
    recorder = Recorder(job)
    while True:
        sampled = algorithm.train()["env_runners"]
        if episodes := int(sampled.get("num_episodes", 0)):  # The mean is of this iteration's.
            recorder.returns.extend([sampled["episode_return_mean"]] * episodes)
        recorder.trained(int(sampled["num_env_steps_sampled_lifetime"]))


if __name__ == "__main__":
    main(Job.given())
