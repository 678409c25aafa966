"""The closing report: where the time went, what limited the run, and what to change."""

from typing import Any

from asyncrl import cpu
from asyncrl.config.plan import Plan
from asyncrl.envs.info import PREFIX
from asyncrl.training.limits import find_limit

_LABELS = {
    "actors": {
        "env": "env",
        "inference": "inference",
        "rpc": "RPC",
        "loop": "Loop code and services",
        "waiting": "waiting for the learner",
    },
    "learner": {"update": "updates", "logging": "logging", "waiting": "waiting for actors"},
}
_FAILURES = {
    "agent_errors": "ended because the agent raised",
    "timeouts": "ran past algo.tool_timeout",
    "out_of_room": "ran out of tokens or of calls",
}


def closing_report(summary: dict[str, Any], plan: Plan) -> str:
    score, unscored = (
        summary["return_mean"],
        "from the dataset" if plan.offline else "no episode ended",
    )
    lines = [
        f"Finished by {summary['stopped_by']}: {summary['env_steps']:,} steps in "
        f"{summary['seconds']:,.1f} s ({rate(summary['steps_per_second'])}), "
        + (f"{unscored}." if score is None else f"mean return {score:,.5g}.{by_policy(summary)}")
    ]
    lines[0] += from_info(summary)
    if summary["best_eval_return"] is not None:
        lines[0] += f" Best evaluation {summary['best_eval_return']:,.5g}."
    elif summary.get("best_score") is not None:
        lines[0] += f" Best {plan.config.checkpoint.metric} {summary['best_score']:,.5g}."
    if summary["compiled"]:
        lines.append(f"It ran compiled, after {summary['compile_seconds']:,.0f} s of compiling.")
        if plan.device != "cpu":
            replayed = "replayed" if summary["cuda_graphs"] else "did not replay"
            lines[-1] += f" Its train step {replayed} CUDA graphs."
    time = summary["time"]
    if time["actors"]:
        lines.append("Where the time went:")
        for side, labels in _LABELS.items():
            shares = (f"{label} {time[side].get(stage, 0):.0%}" for stage, label in labels.items())
            lines.append(f"  {side:8}{', '.join(shares)}")
        possible = verdicts(plan)
        lines.append(possible[find_limit(time["learner"], time["actors"], possible)])
    return "\n".join(lines)


def rate(steps: float) -> str:
    return f"{steps:{',.0f' if steps >= 10 else '.2g'}} steps/s"


def by_policy(figures: dict[str, Any]) -> str:
    """A sentence with each policy's return, if there are several."""
    pairs = [(key.removeprefix("return_mean/"), key) for key in figures]
    each = [f"{name} {figures[key]:,.5g}" for name, key in pairs if name != key]
    return f" By policy: {', '.join(each)}." if len(each) > 1 else ""


def from_info(metrics: dict[str, Any]) -> str:
    """A sentence with the mean of each key of `info`, if there are any."""
    each = [
        f"{k.removeprefix(PREFIX)} {x:,.4g}" for k, x in metrics.items() if k.startswith(PREFIX)
    ]
    return f" Mean {', '.join(each)}." if each else ""


def from_failures(metrics: dict[str, Any]) -> str:
    """A sentence for each way in which episodes of an evaluation of a language model failed."""
    return "".join(
        f" {100 * metrics[name]:.3g}% of the episodes {failure}."
        for name, failure in _FAILURES.items()
        if metrics.get(name)
    )


def verdicts(plan: Plan) -> dict[str, str]:
    """For each thing that can limit this run, sentences that name it and say what to change.

    `find_limit` chooses among them. They are plain text, so that a watcher needs no `Plan`.
    """
    found = {"learner": ("the learner", _for_the_learner(plan))}
    if plan.waits_for_evaluations:
        remedy = "Raise eval.every, or lower eval.episodes."
        found["evaluations"] = "evaluations, which it waits for", remedy
    if plan.steps_in_learner:
        remedy = "Raise actors.loops, so that each step serves more envs."
        found["stepping"] = "stepping the env", remedy
    elif plan.config.launcher == "inline":
        found["inline"] = (
            "launcher=inline, whose parts take turns",
            "For speed, use launcher=local.",
        )
    elif not plan.has_actors:
        found["source"] = "the source of its batches", "Make the Source's take faster."
    else:
        found |= _for_text() if plan.spec.source.text else _for_actors(plan)
    if not plan.is_paced:
        remedy = "If they go on waiting, lower algo.train_every or raise replay.capacity."
        found["unpaced"] = "the actors' wait for the first updates, or for room in replay", remedy
    return {limit: f"Limited by {name}. {remedy}" for limit, (name, remedy) in found.items()}


def _for_the_learner(plan: Plan) -> str:
    gpu = ", or use device=cuda" if plan.device == "cpu" else ""
    if plan.offline:
        return f"Lower algo.batch_size{gpu}."
    if plan.off_policy:
        return f"Lower algo.updates_per_step or algo.batch_size{gpu}."
    if plan.spec.source.text:
        return f"Shorten the conversations{gpu}."
    fewer = "Lower algo.epochs or raise" if getattr(plan.config.algo, "epochs", 1) > 1 else "Raise"
    return f"{fewer} algo.minibatch_size{gpu}."


def _for_text() -> dict[str, tuple[str, str]]:
    return {
        "generation": (
            "generation",
            "Lower algo.max_reply_tokens, or give the model server a GPU.",
        ),
        "env": (
            "the env or the Loop's own code",
            "For more episodes at once, raise algo.max_lag and actors.loops.",
        ),
    }


def _for_actors(plan: Plan) -> dict[str, tuple[str, str]]:
    config = plan.config
    if plan.off_policy and config.algo.max_lag is None:
        waiting = "the hand-overs between rounds", "Raise algo.train_every."
    else:
        freely = "" if plan.unrepeatable or plan.off_policy else ", with repeatable=false"
        waiting = "the lag bound: each side waits for the other", f"Raise algo.max_lag{freely}."
    if config.launcher == "slurm":  # The learner's CPUs say nothing of those that actors have.
        more = f"Raise actors.processes (now {config.actors.processes})."
    elif config.actors.processes >= cpu.cores():
        more = "Every CPU has an actor, so raising actors.processes needs more CPUs."
    else:
        more = f"Raise actors.processes (now {config.actors.processes}, on {cpu.cores()} CPUs)."
    batch = "Raise actors.loops, so that each forward pass serves more."
    local = plan.inference == "local"
    spare = config.model_servers < config.actors.processes
    servers = f" Or raise model_servers (now {config.model_servers})." * spare
    return {
        "waiting": waiting,
        "env": ("the env", f"{more} If it waits on I/O: env.threads=true and more actors.loops."),
        "inference": (
            ("inference", f"{batch} {more}") if local else ("the model server", batch + servers)
        ),
        "rpc": ("RPC", batch if local else f"Use inference=local.{servers}"),
        "loop": ("Loop code and services" if config.loop else "storing steps", more),
    }
