"""Refuses a plan whose learner could not be fed, and notes what its user might not expect."""

from typing import Any

from asyncrl.config.dataset import open_dataset
from asyncrl.config.plan import Plan
from asyncrl.config.sampling import make_sampler
from asyncrl.config.schema import RETURN
from asyncrl.errors import ConfigError
from asyncrl.launch.network import MOOLIB_WARNING, check_transport
from asyncrl.launch.slurm_config import SlurmConfig
from asyncrl.learners.learner import has_bonus
from asyncrl.models.config import ModelConfig
from asyncrl.planning import sizes
from asyncrl.planning.idle_settings import note_idle_settings
from asyncrl.planning.loose_arrays import notes_on_loose_arrays
from asyncrl.replay import Buffer, memory
from asyncrl.replay.config import ReplayConfig
from asyncrl.rpc.directory import own_address
from asyncrl.seeds import keeping_globals

_LARGEST_USUAL_BATCH = 10_000_000


def check_feasible(plan: Plan, here: bool) -> None:
    """If the run is not to be `here`, the memory that it has is what its job asks for.

    Whether the parts fit on that job's nodes is checked as it is submitted.
    """
    config, spec = plan.config, plan.spec
    if config.launcher != "slurm" and config.slurm.dry_run:
        raise ConfigError("slurm.dry_run needs launcher=slurm. To see the settings, use --cfg.")
    if config.launcher == "local" and config.slurm != SlurmConfig():
        plan.notes.append("The slurm settings have no effect without launcher=slurm.")
    if config.network.listen and config.launcher == "inline":
        raise ConfigError("network.listen needs processes. Use launcher=local.")
    if config.transport == "moolib" and config.launcher != "inline":
        check_transport(config.transport)
        plan.notes.append(MOOLIB_WARNING)
    elif here and (config.network.listen or plan.nodes > 1 or plan.actors_apart):
        address = own_address(config.network.interface)
        hint = " Other machines cannot reach that: set network.interface." * (address[:4] == "127.")
        plan.notes.append(f"Parts listen on {address}, for holders of this run's key.{hint}")
    if here and config.precision == "tf32" and plan.device == "cpu":
        plan.notes.append("precision=tf32 has no effect on a CPU.")
    if config.model.cnn != ModelConfig.cnn and not plan.sees_images:
        plan.notes.append("model.cnn has no effect: no observation is an image of 36x36 or more.")
    changed = [key for key, x in vars(config.replay).items() if x != getattr(ReplayConfig, key)]
    changed = [key for key in changed if key != "save"]
    if changed and not plan.off_policy:
        raise ConfigError(
            f"{plan.algorithm.__name__} is {'on-policy' if plan.has_loops else 'offline'} and "
            f"keeps no replay buffer. Remove replay.{changed[0]}."
        )
    limit = memory.total() if here else config.slurm.memory_bytes
    if not spec.source.text:
        _check_batch(plan, limit)
        plan.notes += notes_on_loose_arrays(spec.model)
    if here:
        sizes.check_this_machine(plan)
    note_idle_settings(plan)
    plan.layout().parts_on(0)  # It refuses a pin that names no part or no node.
    if plan.offline:
        _check_dataset(plan, limit)
    if not plan.has_loops:
        return
    if (servers := config.model_servers) > 1 and plan.inference == "local":
        plan.notes.append("model_servers has no effect with inference=local.")
    elif servers > config.actors.processes and not config.network.listen:
        raise ConfigError(
            f"model_servers={servers} needs an actor for each, but "
            f"actors.processes={config.actors.processes}. Lower the first or raise the second."
        )
    if plan.off_policy:
        _check_replay(plan)
    size = plan.fragments_per_batch * plan.spec.rollout * plan.width
    if size != (wanted := getattr(config.algo, plan.round_key)):
        envs = f" from {plan.width} envs" if plan.width > 1 else ""
        plan.notes.append(
            f"A {'round' if plan.off_policy else 'batch'} is whole fragments of algo.rollout="
            f"{config.algo.rollout}{envs}, so it has {size} steps and not "
            f"algo.{plan.round_key}={wanted}."
        )
    if spec.source.agents:
        taken: set[Any] = set()
        for name, agents in spec.players.items():
            frozen = " (frozen)" * (name in spec.frozen)
            own = ", ".join(str(agent) for agent in agents if agent not in taken)
            plan.notes.append(f"Policy {name}{frozen}: {own or 'only where the Loop assigns it'}")
            taken.update(agents)


def _check_batch(plan: Plan, limit: int | None) -> None:
    algo, most = plan.config.algo, max(plan.config.stop.steps or 0, _LARGEST_USUAL_BATCH)
    for key in ("batch_size", "rollout", "train_every"):
        if limit:
            memory.check_fits(getattr(algo, key, 0), plan.step_bytes, f"algo.{key}", limit)
        if getattr(algo, key, 0) > most:
            raise ConfigError(
                f"algo.{key}={getattr(algo, key):,} is more than {_LARGEST_USUAL_BATCH:,} and more "
                "than stop.steps. Lower it, or raise stop.steps."
            )


def _check_dataset(plan: Plan, limit: int | None) -> None:
    config, spec, name = plan.config, plan.spec, plan.algorithm.__name__
    refusals = {
        f"an env with one agent, and {spec.source.name} has several": spec.source.agents,
        "model.recurrent=false, because it learns from single steps": spec.model.state_size,
        "stop.score=null, because it plays no training episodes": (
            config.stop.score is not None and config.stop.metric == RETURN
        ),
    }
    for need in (need for need, lacking in refusals.items() if lacking):
        raise ConfigError(f"{name} needs {need}.")
    dataset = open_dataset(config.algo.dataset, spec.model.spaces, spec.source.name)
    if limit and dataset.total_steps * (each := plan.step_bytes) > limit:
        raise ConfigError(
            f"The dataset needs {dataset.total_steps * each / 1e9:,.1f} GB of memory, but there "
            f"are {limit / 1e9:,.1f} GB. Take a part of it with minari.split_dataset."
        )
    plan.notes.append(f"{dataset.total_steps:,} steps in {dataset.total_episodes:,} episodes.")


def _check_replay(plan: Plan) -> None:
    config, algo, capacity = plan.config, plan.config.algo, plan.capacity
    if algo.learning_starts > capacity:
        raise ConfigError(
            f"algo.learning_starts={algo.learning_starts:,} steps can never be in a buffer of "
            f"replay.capacity={capacity:,}. Lower the first or raise the second."
        )
    if not plan.is_paced and algo.max_lag is not None:
        raise ConfigError(
            f"algo.max_lag={algo.max_lag} makes actors wait for the learner, and "
            "algo.updates_per_step=null says that they do not. Set algo.max_lag=null."
        )
    width = plan.width * max(map(plan.spec.seats, plan.spec.models))
    if (shards := config.replay.shards) > plan.loops:
        raise ConfigError(
            f"replay.shards={shards} needs a Loop for each, but the run has {plan.loops}. Lower "
            f"it, or raise actors.{'groups' if plan.width > 1 else 'loops'} or actors.processes."
        )
    if shards > 1 and (least := plan.loops * algo.rollout * width) > capacity:
        raise ConfigError(
            f"With replay.shards, replay.capacity={capacity:,} must hold a fragment of every "
            f"Loop. Raise it to {least:,} or more."
        )
    if (ahead := (plan.lead + 1) * plan.fragments_per_batch * algo.rollout * width) > capacity:
        raise ConfigError(
            f"Actors may be {ahead:,} steps ahead, which would overwrite steps before their turn "
            f"in replay.capacity={capacity:,}. Raise that, or lower algo.max_lag or "
            "algo.train_every."
        )
    if has_bonus(plan.algorithm) and algo.n_step > 1:
        raise ConfigError("reward_bonus is added once to each transition. Set algo.n_step=1.")
    for policy in plan.spec.trained if config.replay.sampler else ():
        with keeping_globals():  # To hear now what its constructor refuses.
            make_sampler(plan, policy, Buffer(1), 0)
    if config.stop.steps and config.stop.steps <= algo.learning_starts:
        plan.notes.append(
            "Little or nothing will be learned: stop.steps is within "
            f"algo.learning_starts={algo.learning_starts:,}."
        )
