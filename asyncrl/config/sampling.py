"""Builds the sampler of a policy's replay."""

from typing import Any

import numpy as np

from asyncrl import seeds
from asyncrl.config.dataset import read_dataset
from asyncrl.config.plan import Plan
from asyncrl.learners import Learner
from asyncrl.replay import Buffer, Sampler


def reading(plan: Plan) -> dict[str, Any]:
    """How each buffer of a run makes transitions of its steps. An Auxiliary needs single steps."""
    algo, ours = plan.config.algo, Learner.make_auxiliaries
    first_steps = algo.n_step > 1 and plan.algorithm.make_auxiliaries is not ours
    return {"n_step": algo.n_step, "gamma": algo.gamma, "first_steps": first_steps}


def make_sampler(plan: Plan, policy: str, replay: Buffer, seed: int) -> Sampler:
    (cls, arguments), algo = plan.config.replay.sampler, plan.config.algo
    spaces, source = plan.spec.models[policy].spaces, plan.spec.source

    def load_dataset(name: str) -> Buffer:
        return read_dataset(name, spaces, source, seed=seeds.derive(seed, name), **reading(plan))

    sampler = cls.__new__(cls)
    sampler.replay, sampler.algo, sampler.spaces = replay, algo, spaces
    sampler.np_random = np.random.default_rng(seeds.derive(seed, "sampler"))
    sampler.load_dataset, sampler.shape_reward = load_dataset, source.shape_reward
    sampler._make_env, sampler._has_own_loop = source.closed_env, bool(plan.config.loop)
    sampler._kept_info = packer.keys if (packer := plan.spec.info_packer) else ()
    sampler.__init__(**arguments)
    return sampler
