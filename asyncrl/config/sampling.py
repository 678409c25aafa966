"""Builds the sampler of a policy's replay."""

import numpy as np

from asyncrl import seeds
from asyncrl.config.dataset import read_dataset
from asyncrl.config.plan import Plan
from asyncrl.replay import Buffer, Sampler


def make_sampler(plan: Plan, policy: str, replay: Buffer, seed: int) -> Sampler:
    (cls, arguments), algo = plan.config.replay.sampler, plan.config.algo
    spaces, source = plan.spec.models[policy].spaces, plan.spec.source

    def load_dataset(name: str) -> Buffer:
        options = {"n_step": algo.n_step, "gamma": algo.gamma, "seed": seeds.derive(seed, name)}
        return read_dataset(name, spaces, source, **options)

    sampler = cls.__new__(cls)
    sampler.replay, sampler.algo, sampler.spaces = replay, algo, spaces
    sampler.np_random = np.random.default_rng(seeds.derive(seed, "sampler"))
    sampler.load_dataset, sampler.shape_reward = load_dataset, source.shape_reward
    sampler._make_env, sampler._has_own_loop = source.closed_env, bool(plan.config.loop)
    sampler.__init__(**arguments)
    return sampler
