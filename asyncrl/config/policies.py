"""Which policy plays which of an env's agents."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from asyncrl import settings
from asyncrl.data import DEFAULT_MODULE
from asyncrl.errors import ConfigError, suggest
from asyncrl.launch.program import check_name
from asyncrl.settings import setting
from asyncrl.spaces import Spaces

_RULES = ("shared", "separate")


@dataclass
class PolicyConfig:
    agents: list[str] | str | None = setting(
        None, "Names or patterns of those that it can play; null is NAME and `NAME_*`."
    )
    frozen: bool = setting(False, "It acts, and is not trained.")
    init_from: str | None = setting(None, "A run or checkpoint whose weights it starts from.")
    init_policy: str | None = setting(None, "Whose there; null is its namesake, or the only one.")


def parse_policies(values: Any) -> str | dict[str, PolicyConfig] | None:
    if not values or values in _RULES:
        return values or None
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"policies={values} is not a valid choice. {suggest(values, _RULES)} "
            "To name them, write policies.NAME.agents=[AGENT,...]."
        )
    for name in values:
        check_name(str(name))
    return {
        str(k): settings.build(PolicyConfig, x or {}, f"policies.{k}") for k, x in values.items()
    }


def choose_players(policies: Any, agents: dict[Any, Spaces], env: str) -> dict[str, list[Any]]:
    """The agents that each policy can play. The first policy to list an agent plays it."""
    if not agents:
        if policies:
            raise ConfigError(f"policies is for envs with several agents, and {env} has one.")
        return {DEFAULT_MODULE: []}
    if policies is None:
        return _by_spaces(agents)
    if policies == "separate":
        return {str(agent): [agent] for agent in agents}
    if policies == "shared":
        players = {DEFAULT_MODULE: list(agents)}
    else:
        players = {name: _matching(name, x.agents, agents) for name, x in policies.items()}
    if left := [str(a) for a in agents if not any(a in each for each in players.values())]:
        raise ConfigError(
            f"{', '.join(left)} of {env} {'has' if len(left) == 1 else 'have'} no policy. "
            f"Add one, as in policies.others.agents=[{','.join(left)}]."
        )
    if policies != "shared" and all(policy.frozen for policy in policies.values()):
        raise ConfigError("Every policy is frozen, so there is nothing to train.")
    for name, (first, *others) in players.items():
        for other in (x for x in others if agents[x] != agents[first]):
            raise ConfigError(
                f"Policy {name} cannot play both {first}, with {agents[first]}, and {other}, with "
                f"{agents[other]}. Give them separate policies."
            )
    return players


def _matching(name: str, patterns: Any, agents: dict[Any, Spaces]) -> list[Any]:
    given = [patterns] if isinstance(patterns, str) else patterns
    groups = [[x] for x in given] if given else [[name, f"{name}_*"]]
    found = [[a for a in agents if any(fnmatchcase(str(a), x) for x in each)] for each in groups]
    for group, matched in zip(groups, found, strict=True):
        if not matched:
            raise ConfigError(
                f"policies.{name}.agents: no agent is named {' or '.join(group)}. "
                f"The env has {', '.join(map(str, agents))}."
            )
    return [agent for agent in agents if any(agent in matched for matched in found)]


def _by_spaces(agents: dict[Any, Spaces]) -> dict[str, list[Any]]:
    """Agents with equal spaces share a policy, which is named as they are: `adversary_0`..."""
    firsts: list[Any] = []
    for agent, spaces in agents.items():
        firsts += [agent] * all(agents[first] != spaces for first in firsts)
    groups = [[a for a in agents if agents[a] == agents[first]] for first in firsts]
    stems = [str(first).rpartition("_")[0] or str(first) for first in firsts]
    names = stems if len(set(stems)) == len(stems) else list(map(str, firsts))
    return dict(zip(names if len(groups) > 1 else [DEFAULT_MODULE], groups, strict=True))
