"""Makes the `Plan` of a run from its settings, by probing its env and building its model once.

Whatever can be refused is refused here, before any work starts.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Discrete

from asyncrl import cpu, settings
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.video import check_can_write
from asyncrl.config.defaults import (
    set_defaults_for_spaces,
    set_recurrent_defaults,
    set_replay_defaults,
)
from asyncrl.config.hindsight import plan_hindsight
from asyncrl.config.layout import service_name
from asyncrl.config.plan import Plan, WeightBytes
from asyncrl.config.policies import choose_players
from asyncrl.config.schema import ActorsConfig, Config, parse, unparse
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.keys import ObservedKeys
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.families import Family, family_of
from asyncrl.families.offline import DatasetSource
from asyncrl.launch.part import failed
from asyncrl.learners import Learner, OffPolicyLearner
from asyncrl.loops import VectorLoop
from asyncrl.models import LanguageModel, OffPolicyModel
from asyncrl.models.actions import is_bounded
from asyncrl.models.config import ModelConfig
from asyncrl.models.model import Model, ModelSpec
from asyncrl.planning.auto import (
    Size,
    choose_block,
    choose_branches,
    choose_compiling,
    choose_device,
    choose_inference,
    choose_precision,
    choose_spread,
    choose_threads,
    expect_device,
    objection_to_repeating,
)
from asyncrl.planning.eval_env import check_alike, overlay
from asyncrl.planning.feasibility import check_feasible
from asyncrl.planning.language import check_language
from asyncrl.planning.metrics import check_metrics
from asyncrl.planning.openspiel import check_players, seat_opponent
from asyncrl.planning.sizes import check_model_fits, weight_bytes
from asyncrl.replay.hindsight import GOALS, Hindsight
from asyncrl.rpc import Handle
from asyncrl.settings import Target
from asyncrl.spaces import Spaces


def make_plan(
    values: Mapping[str, Any], *, for_training: bool = True, in_job: bool = False
) -> Plan:
    with contextlib.chdir(home := Path.cwd()):  # The user's code may go elsewhere.
        return _make_plan(values, home, for_training, in_job)


def _make_plan(values: Mapping[str, Any], home: Path, for_training: bool, in_job: bool) -> Plan:
    algorithm, config = parse(values)
    (family := family_of(algorithm)).check(algorithm.__name__, config)
    here = for_training and (in_job or config.launcher != "slurm")  # Or its hardware is unknown.
    source = EnvSource(config.env, _keys_in_use(config))
    check_players(algorithm, source, for_training)
    filmed = config.eval.video and not config.eval.env
    spaces = _probe(source, home, filmed, members=bool(config.callbacks))
    if config.eval.video:
        check_can_write(Path("any.mp4"))
        if not config.eval.every and for_training:
            raise ConfigError("eval.video films periodic evaluations. Also set eval.every.")
    check_language(algorithm, config, source)
    packer = plan_hindsight(config, values, source, spaces) if for_training else None
    source.notes += set_recurrent_defaults(config, values)
    players = choose_players(config.policies, source.agents, source.name)
    each_spaces = [spaces[agents[0]] if agents else spaces for agents in players.values()]
    trained = any(starts_trained(values, policy) for policy in players)
    chosen = set_defaults_for_spaces(algorithm, config, values, each_spaces, trained)
    if family.off_policy:
        chosen += set_replay_defaults(config, values, each_spaces)
    models, weights, parameters = {}, {}, 0
    for (policy, agents), own in zip(players.items(), each_spaces, strict=True):
        owner = f"{agents[0]} of " if agents else ""
        _check_actions(algorithm, own.action, owner + source.name)
        model_spec = specify_model(algorithm, own, config.model, config.algo)
        check_model_fits(config, trained_here=here)
        # Most language models are stored in bf16, and are then only mapped into memory.
        model = build_quietly(model_spec._replace(precision="bf16"))
        if not source.text:
            _check_model(model)
        given = starts_trained(values, policy)
        models[policy] = model_spec._replace(
            policy=policy, state_size=model.state_size, starts_trained=given
        )
        weights[policy] = weight_bytes(model)
        parameters = max(parameters, sum(parameter.numel() for parameter in model.parameters()))
    named = config.policies if isinstance(config.policies, dict) else {}
    inline = config.launcher == "inline"
    spec = ActorSpec(
        source=source,
        models=models,
        loop=_choose_loop(config.loop, source, family),
        algo=config.algo,
        services={name: Handle(service_name(name), x.cls) for name, x in config.services.items()},
        timeout=None if inline else config.faults.timeout,
        players=players,
        frozen={name for name, policy in named.items() if policy.frozen},
        rollout=getattr(config.algo, family.rollout_key, 1),
        off_policy=family.off_policy,
        bounds_lag=getattr(config.algo, "max_lag", None) is not None,
        has_callbacks=bool(config.callbacks),
        # Inline, the learner stops the Loops for as long as it trains.
        tool_timeout=None if for_training and inline else vars(config.algo).get("tool_timeout"),
        info_keys=config.info_keys(),
        info_packer=packer,
    )
    size = Size(parameters, spec.sees_images, source.text)
    plan = _lay_out(algorithm, config, spec, size, weights, for_training, in_job)
    plan.notes += chosen
    if config.eval.env or config.eval.opponent is not None:
        plan.eval_spec = _eval_spec(algorithm, config, spec, spaces, home)
    if for_training:
        check_feasible(plan, here)
        check_metrics(plan)
    return plan


def _lay_out(
    algorithm: type[Learner],
    config: Config,
    spec: ActorSpec,
    size: Size,
    weights: dict[str, WeightBytes],
    for_training: bool,
    in_job: bool,
) -> Plan:
    """Decide the devices, the processes and the threads, and note what a user might not expect."""
    family, source, notes = family_of(algorithm), spec.source, list(spec.source.notes)
    here = for_training and (in_job or config.launcher != "slurm")
    count = -(-config.learners.count // (config.slurm.nodes if in_job else 1))
    allotted = in_job and config.slurm.gpus_per_node > 0
    in_learner = bool(source.tensors) and family.has_loops
    if in_learner and (objection := family.objection_to_tensors(config)):
        in_learner = False
        notes.append(f"The env's tensors go through numpy and actors, because of {objection}.")
    wanted = source.tensors if in_learner and config.device == "auto" else config.device
    device = choose_device(str(wanted), size.parameters, count, allotted) if here else "cpu"
    if for_training and not here:
        device = expect_device(config.device, config.slurm.gpus_per_node > 0)
    if source.text and not for_training:  # Unlike other models, it is evaluated on any GPU.
        device = choose_device("cpu" if config.device == "cpu" else "auto", size.parameters, 1)
    if allotted and device == "cpu" and config.device == "auto":
        notes.append(f"The job has GPUs, but torch {torch.__version__} finds too few to use.")
    precision = choose_precision(config, device, size)
    if source.text:
        spec.models |= {key: x._replace(precision=precision) for key, x in spec.models.items()}
    inference = choose_inference(config, device, size)
    acts_on_gpu = device != "cpu" and (inference == "server" or in_learner)
    wanted_groups, actors = config.actors.groups, config.actors
    groups = wanted_groups or _choose_groups(config, source, inference, here and device == "cpu")
    groups = 1 if in_learner else groups
    if here or not for_training:
        actors.groups = groups  # It goes into config.yaml, since a resume needs the same Loops.
    width = _choose_width(actors.loops, groups, source)
    made_groups = max(actors.loops // width, 1)
    if for_training and source.vector and wanted_groups not in (None, made_groups):
        notes.append(
            f"actors.groups={wanted_groups} becomes {made_groups}, so that the groups are equal."
        )
    has_actors = family.has_loops and not in_learner
    servers = config.model_servers * len(spec.models) * (has_actors and inference == "server")
    threads = config.learners.threads or choose_threads(
        config, device, precision, size, learners=count, acts=has_actors and for_training
    )
    others = actors.processes * has_actors + servers
    # A service, or a model server on the CPU, has threads of its own, which would spin too.
    alone = not config.services and (device != "cpu" or not servers)
    written = unparse(algorithm, config)  # Before spreading, which goes by this machine's cores.
    if here and not in_learner and config.launcher == "local":
        _spread(actors, width, cpu.cores() - count * threads - servers)
    envs_per_actor = width if in_learner else max(actors.loops // width, 1) * width
    if for_training and has_actors and envs_per_actor != actors.loops:
        notes.append(
            f"actors.loops={actors.loops} becomes {envs_per_actor}, because "
            f"{source.name} steps {width} envs at a time."
        )
    turns = groups if inference == "server" or source.vector else 1
    envs_per_pass = max(actors.loops * actors.processes // turns, 1)
    return Plan(
        algorithm=algorithm,
        config=config,
        spec=spec,
        eval_spec=spec,
        values=written,
        name=config.run.name or f"{algorithm.__name__.lower()}-{source.name}",
        weights=weights,
        width=width,
        groups=groups,
        envs_per_actor=envs_per_actor,
        round_key=family.round_key,
        has_loops=family.has_loops,
        offline=issubclass(family.Source, DatasetSource),
        steps_in_learner=in_learner,
        can_split=family.can_split(algorithm),
        inference=inference,
        device=device,
        precision=precision,
        threads=threads,
        spins=alone and threads > 1 and count * threads + others <= cpu.cores(),
        branches=choose_branches(config, device, size, threads),
        compiling=choose_compiling(config, size, envs_per_pass, device != "cpu", acts_on_gpu),
        unrepeatable=objection_to_repeating(config, source),
        block=choose_block(size, acts_on_gpu),
        notes=notes,
    )


def _probe(source: EnvSource, home: Path, render: bool, members: bool = False) -> Any:
    try:
        return source.probe(home, render, members)
    except ConfigError:
        raise
    except Exception as error:
        raise failed(f"The constructor of {source.name}", error) from None


def _eval_spec(
    algorithm: type[Learner], config: Config, spec: ActorSpec, spaces: object, home: Path
) -> ActorSpec:
    values = overlay(settings.plain(config.env), config.eval.env or {})
    env = settings.build(EnvConfig, values, "eval.env")
    try:
        with contextlib.chdir(home):  # The first env may have gone elsewhere.
            source = EnvSource(env, spec.source.keys)
            check_players(algorithm, source, for_training=False)
            seat_opponent(source, config.eval.opponent)
            its_spaces = _probe(source, home, config.eval.video)
        loop = _choose_loop(config.loop, source, family_of(algorithm))
    except ConfigError as error:
        raise ConfigError(f"With eval.env: {error}" if config.eval.env else str(error)) from None
    check_alike(spec.source, spaces, source, its_spaces)
    return dataclasses.replace(spec, source=source, loop=loop)


def starts_trained(values: Mapping[str, Any], policy: str) -> bool:
    named = values["policies"] if isinstance(values.get("policies"), Mapping) else {}
    return bool(values.get("init_from") or (named.get(policy) or {}).get("init_from"))


def _keys_in_use(config: Config) -> ObservedKeys:
    model, sampler = config.model, config.replay.sampler
    goals = GOALS if sampler and issubclass(sampler.cls, Hindsight) else ()
    return ObservedKeys.of(model.actor_keys, model.critic_keys, goals)


def _check_model(model: Model) -> None:
    name = type(model).__name__
    if model.config.recurrent and not model.state_size:
        raise ConfigError(f"{name} has no state, so it needs model.recurrent=false.")
    if model.critic_space is not model.actor_space and not model.has_critic_encoder:
        raise ConfigError(f"{name} has no critic apart from its policy. Remove model.critic_keys.")
    if model.config.freeze and not any(x.requires_grad for x in model.parameters()):
        raise ConfigError("model.freeze leaves nothing to train. Name fewer parts.")


def _check_actions(algorithm: type[Learner], space: Any, owner: str) -> None:
    if needs := algorithm.Model.needs(space):
        other = (
            "dqn or algo=" if isinstance(space, Discrete) else "sac or algo=" * is_bounded(space)
        )
        raise ConfigError(
            f"{algorithm.__name__.lower()} needs {needs}, but {owner} has {space}. "
            f"Use algo={other}ppo."
        )


def specify_model(
    algorithm: type[Learner], spaces: Spaces, config: ModelConfig, algo: Learner.Config | None
) -> ModelSpec:
    explores = issubclass(algorithm.Model, OffPolicyModel)
    if issubclass(algorithm, OffPolicyLearner) and not explores:
        raise ConfigError(
            f"{algorithm.__name__}.Model must be a subclass of asyncrl.OffPolicyModel, "
            f"but is {algorithm.Model.__name__}."
        )
    needs_algo = explores or issubclass(algorithm.Model, LanguageModel)
    return ModelSpec(algorithm.Model, spaces, config, algo=algo if needs_algo else None)


def _choose_loop(loop: Target | None, source: EnvSource, family: Family) -> Target:
    kind = family.runner(source).loop_class
    if loop is None or issubclass(loop.cls, kind):
        return loop or Target(kind, {})
    name = loop.cls.__name__
    if source.agents:
        raise ConfigError(
            f"{source.name} has several agents, so {name} must be an asyncrl.MultiAgentLoop."
        )
    if source.vector:
        raise ConfigError(
            f"{source.name} steps many envs at once, so {name} must be an "
            "asyncrl.VectorLoop."
            + " For single envs, use env.backend=gymnasium."
            * bool(source.config.id)
        )
    if issubclass(loop.cls, VectorLoop):
        raise ConfigError(f"{name} needs a vector env. Set env.backend to vector or envpool.")
    raise ConfigError(f"{name} needs a PettingZoo env, but {source.name} has one agent.")


def _choose_groups(config: Config, source: EnvSource, inference: str, on_cpu: bool) -> int:
    """A second group doubles the calls, and pays only if it runs while the first one waits."""
    waits = inference == "server" or config.services or config.env.threads
    # On a CPU, a CNN loses more by half-size passes than Atari's threads gain by the overlap.
    pooled_atari = source.vector and source.backend.atari
    if waits or not (source.backend.steps_at_once or (pooled_atari and on_cpu)):
        return 2
    # A batch is whole fragments, so wider ones must not change its size.
    steps = getattr(config.algo, "train_every", config.algo.batch_size)
    return 2 if steps % (getattr(config.algo, "rollout", 1) * config.actors.loops) else 1


def _spread(actors: ActorsConfig, width: int, spare_cores: int) -> None:
    """The Loops, their envs and their seeds are the same in any number of processes."""
    if actors.spread and actors.processes == 1 and not actors.loops % width:
        actors.processes = choose_spread(actors.loops // width, spare_cores)
        actors.loops //= actors.processes


def _choose_width(loops: int, most: int, source: EnvSource) -> int:
    """The envs of one Loop. Groups are equal, so there may be fewer than were asked for."""
    if not source.vector:
        return 1
    groups = max(n for n in range(1, min(most, loops) + 1) if not loops % n)
    return source.fixed_width or loops // groups


def build_quietly(model: ModelSpec) -> Model:
    """A model that leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        return model.build()
