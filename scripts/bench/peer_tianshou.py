"""Tianshou's side of a job: its collector and algorithms, in the loop that its trainer runs."""

from typing import Any

import gymnasium
import numpy as np
import torch
from job import Job, Recorder
from peer_init import initialise
from tianshou.algorithm import PPO, SAC
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step


def make_envs(job: Job) -> tuple[Any, Any, Any]:
    """The envs, and the observation and action spaces of one."""
    if job.envpool:
        import envpool

        pool = envpool.make_gymnasium(job.env, num_envs=job.envs, seed=job.seed)
        return pool, pool.observation_space, pool.action_space
    envs = DummyVectorEnv([lambda: gymnasium.make(job.env)] * job.envs)
    envs.seed(job.seed * job.envs)
    return envs, envs.observation_space[0], envs.action_space[0]


def ppo(job: Job, observations: Any, actions: Any) -> PPO:
    if job.atari:
        from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet

        cnn = DQNet(*observations.shape, actions.n, features_only=True, output_dim_added_layer=512)
        bodies = [ScaledObsInputActionReprNet(cnn)] * 2
    else:
        shape = {"state_shape": observations.shape, "hidden_sizes": [64, 64]}
        bodies = [Net(**shape, activation=torch.nn.Tanh) for _ in range(2)]
    actor = DiscreteActor(preprocess_net=bodies[0], action_shape=actions.n, softmax_output=False)
    critic = DiscreteCritic(preprocess_net=bodies[1])
    initialise(actor, critic)
    adam = AdamOptimizerFactory(lr=job.lr)
    if job.anneal_lr:
        adam.with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, job.steps, job.batch))
    return PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=actions),
        critic=critic,
        optim=adam,
        eps_clip=job.clip,
        ent_coef=job.entropy,
        max_grad_norm=0.5,
        gae_lambda=job.gae_lambda,
        gamma=job.gamma,
        max_batchsize=job.minibatch if job.atari else job.batch,
        return_scaling=not job.atari,
    )


def sac(job: Job, observations: Any, actions: Any) -> SAC:
    shape = {"state_shape": observations.shape, "hidden_sizes": [256, 256]}
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(**shape),
        action_shape=actions.shape,
        unbounded=True,
        conditioned_sigma=True,
    )
    critic, critic2 = (
        ContinuousCritic(preprocess_net=Net(**shape, action_shape=actions.shape, concat=True))
        for _ in range(2)
    )
    adam = AdamOptimizerFactory(lr=job.lr)
    return SAC(
        policy=SACPolicy(actor=actor, action_space=actions),
        policy_optim=adam,
        critic=critic,
        critic_optim=adam,
        critic2=critic2,
        alpha=AutoAlpha(-actions.shape[0], 0.0, adam),
    )


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed)
    np.random.seed(job.seed)
    envs, *spaces = make_envs(job)
    on_policy = job.algorithm == "ppo"
    algorithm = (ppo if on_policy else sac)(job, *spaces)
    buffer = VectorReplayBuffer(job.batch if on_policy else 1_000_000, job.envs)
    collector, recorder, steps = Collector(algorithm, envs, buffer), Recorder(job), 0
    collector.reset()
    with policy_within_training_step(algorithm.policy):
        while True:
            collected = collector.collect(n_step=job.batch, random=steps < job.learning_starts)
            steps += collected.n_collected_steps
            if on_policy:
                algorithm.update(buffer=buffer, batch_size=job.minibatch, repeat=job.epochs)
                collector.reset_buffer(keep_statistics=True)
            elif steps > job.learning_starts:
                algorithm.update(buffer=buffer, sample_size=job.minibatch)
            recorder.returns.extend(collected.returns)
            recorder.trained(steps)


if __name__ == "__main__":
    main(Job.given())
