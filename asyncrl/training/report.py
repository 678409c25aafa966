"""The closing report: where the time went, what limited the run, and what to change."""

from typing import Any

from asyncrl import cpu
from asyncrl.config.plan import Plan
from asyncrl.envs.info import PREFIX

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
_IDLE = 0.2
"""A side that waits for less than this share of its time is kept busy."""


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
        lines.append("Limited by {}. {}".format(*diagnose(time, plan)))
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


def diagnose(time: dict[str, dict[str, float]], plan: Plan) -> tuple[str, str]:
    """The limiting stage, and the settings that would ease it."""
    config, actors = plan.config, dict(time["actors"])
    if plan.waits_for_evaluations and time["learner"].get("logging", 0) > 0.5:
        return "evaluations, which it waits for", "Raise eval.every, or lower eval.episodes."
    if plan.steps_in_learner and time["learner"].get("waiting", 0) > 0.5:
        return "stepping the env", "Raise actors.loops, so that each step serves more envs."
    if config.launcher == "inline" and not plan.steps_in_learner:
        return "launcher=inline, whose parts take turns", "For speed, use launcher=local."
    if time["learner"].get("waiting", 0) < _IDLE or plan.steps_in_learner:
        gpu = ", or use device=cuda" if plan.device == "cpu" else ""
        if plan.off_policy:
            return "the learner", f"Lower algo.updates_per_step or algo.batch_size{gpu}."
        if plan.spec.source.text:
            return "the learner", f"Shorten the conversations{gpu}."
        fewer = "Lower algo.epochs or raise" if getattr(config.algo, "epochs", 1) > 1 else "Raise"
        return "the learner", f"{fewer} algo.minibatch_size{gpu}."
    if plan.spec.source.text:
        if actors.get("inference", 0) > actors.get("env", 0) + actors.get("loop", 0):
            return "generation", "Lower algo.max_reply_tokens, or give the model server a GPU."
        return "the env", "For more episodes at once, raise algo.max_lag and actors.loops."
    if actors.pop("waiting", 0) > _IDLE:
        if plan.off_policy and config.algo.max_lag is None:
            return "the hand-overs between rounds", "Raise algo.train_every."
        freely = "" if plan.unrepeatable or plan.off_policy else ", with repeatable=false"
        return "the lag bound: each side waits for the other", f"Raise algo.max_lag{freely}."
    more = f"Raise actors.processes (now {config.actors.processes}, on {cpu.cores()} CPUs)."
    if config.actors.processes >= cpu.cores():
        more = "Every CPU has an actor, so raising actors.processes needs more CPUs."
    batch = "Raise actors.loops, so that each forward pass serves more."
    local = plan.inference == "local"
    spare = config.model_servers < config.actors.processes
    servers = f" Or raise model_servers (now {config.model_servers})." * spare
    advice = {
        "env": ("the env", f"{more} If it waits on I/O: env.threads=true and more actors.loops."),
        "inference": ("inference", f"{batch} {more}" if local else batch + servers),
        "rpc": ("RPC", batch if local else f"Use inference=local.{servers}"),
        "loop": ("Loop code and services" if config.loop else "storing steps", more),
    }
    return advice[max(actors, key=actors.__getitem__)]
