"""Builds the sampler of a policy's replay."""

from typing import Any

import numpy as np

from asyncrl import seeds
from asyncrl.config.dataset import read_dataset
from asyncrl.config.plan import Plan
from asyncrl.construction import construct
from asyncrl.learners import Learner
from asyncrl.replay import Buffer, Sampler
from asyncrl.rpc.services import blocking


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

    attributes = {
        "replay": replay,
        "algo": algo,
        "spaces": spaces,
        "services": blocking(plan.spec.services),
        "np_random": np.random.default_rng(seeds.derive(seed, "sampler")),
        "load_dataset": load_dataset,
        "shape_reward": source.shape_reward,
        "_make_env": source.closed_env,
        "_has_own_loop": bool(plan.config.loop),
        "_kept_info": packer.keys if (packer := plan.spec.info_packer) else (),
    }
    return construct(cls, attributes, **arguments)
