"""A tiny run of every algorithm, and of each kind of model."""

import asyncrl
from asyncrl.config.overrides import merge

ON_POLICY = {"algo": {"rollout": 8, "batch_size": 32, "minibatch_size": 16, "epochs": 2}}
OFF_POLICY = {
    "algo": {"rollout": 4, "train_every": 8, "batch_size": 8, "learning_starts": 16}
    | {"updates_per_step": 0.5},
    "replay": {"capacity": 200},
}
OFFLINE = {"algo": {"batch_size": 2, "dataset": "any-v0"}, "eval": {"every": None}}
PENDULUM, PIXELS = {"env": {"id": "Pendulum-v1"}}, {"env": {"factory": "tests.probes.Pixels"}}
SCHEDULED = {"algo": {"lr_schedule": "linear", "clip_schedule": "linear"}}
CASES = {
    **{name: (name, ON_POLICY) for name in ("ppo", "impala", "appo")},
    "ppo, schedules": ("ppo", merge(ON_POLICY, SCHEDULED) | PENDULUM),
    "ppo, recurrent": ("ppo", ON_POLICY | {"model": {"recurrent": True}}),
    "ppo, bf16": ("ppo", ON_POLICY | PENDULUM | {"precision": "bf16", "model": {"hidden": [128]}}),
    "ppo, pixels": ("ppo", ON_POLICY | PIXELS),
    "dqn": ("dqn", OFF_POLICY),
    "dqn, pixels": ("dqn", OFF_POLICY | PIXELS),
    **{
        name: (name, OFF_POLICY | PENDULUM)
        for name in ("ddpg", "td3", "sac", "redq", "tqc", "crossq", "xqc")
    },
    "dqn, recurrent": ("dqn", OFF_POLICY | {"model": {"recurrent": True}}),
    "sac, recurrent": ("sac", OFF_POLICY | PENDULUM | {"model": {"recurrent": True}}),
    "pqn": ("pqn", ON_POLICY),
    **{name: (name, OFFLINE | PENDULUM) for name in ("bc", "iql", "td3bc")},
}


def train_case(case, folder, **settings):
    """An offline case first records its dataset, wherever MINARI_DATASETS_PATH says."""
    algorithm, own = case
    small = {
        "env": own.get("env", {"id": "CartPole-v1"}),
        "launcher": "inline",
        "actors": {"loops": 4},
        "model": {"hidden": [8]},
        "stop": {"steps": 64},
        "run": {"dir": folder},
    }
    if dataset := own["algo"].get("dataset"):
        dataset = f"{folder.name}-v0"
        teacher = train_case(("ppo", ON_POLICY | PENDULUM), folder.with_suffix(".teacher"))
        asyncrl.record(teacher, dataset, episodes=1)
        own = merge(own, {"algo": {"dataset": dataset}})
    return asyncrl.train(algorithm, quiet=True, **merge(merge(small, settings), own))
