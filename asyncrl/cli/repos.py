"""`asyncrl repo`: listing and running a repository's code."""

import json
from argparse import Namespace
from typing import Any

from asyncrl.cli.tables import plain, print_table
from asyncrl.errors import ConfigError
from asyncrl.registry.repo import Repo
from asyncrl.training import overrides


def run_repo_list(arguments: Namespace) -> None:
    repo = Repo(arguments.source, arguments.ref, components=arguments.components)
    if arguments.json:
        print(json.dumps(repo.components))
    else:
        print(plain(f"{repo.url} at {repo.commit}"))
        rows = [
            [
                name,
                x.get("class") or x["script"],
                " ".join(x.get("versions", ())),
                x.get("about", ""),
            ]
            for name, x in repo.components.items()
        ]
        print_table(["name", "class or script", "versions", "about"], rows)
    if arguments.save:
        repo.save_components(arguments.save)


def run_repo_run(arguments: Namespace) -> None:
    options = {key: getattr(arguments, key) for key in ("components", "venv", "trust")}
    repo = Repo(arguments.source, arguments.ref, **options)
    args, named = _arguments(arguments.arguments)
    place = named.pop("run", {})
    if arguments.call:
        method_args, method_named = _arguments(arguments.call[1:])
        place |= method_named.pop("run", {})
        built = repo.build(arguments.name, *args, **named)
        run = built.call(arguments.call[0], *method_args, run=place, **method_named)
    else:
        run = repo.run(arguments.name, *args, run=place, **named)
    summary = run.summary
    figures = (
        f"{plain(summary.get('env_steps'))} steps, mean return {plain(summary.get('return_mean'))}"
    )
    print(
        f"Finished in {summary['seconds']:,.1f} s" + f": {figures}" * ("env_steps" in summary) + "."
    )
    print(f"Tracked as run {run.id}, in {run.dir}.")


def _arguments(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    """Values by position, and `key=value` by name, both typed as overrides are."""
    args, named = [], dict[str, Any]()
    for word in words:
        key, equals, text = word.partition("=")
        if key.startswith("run."):
            named = overrides.apply(named, overrides.parse([word])[0])
            continue
        ((found,),) = overrides.parse([f"value={text if equals else word}"])
        if not equals:
            args.append(found.value)
        elif key in named:
            raise ConfigError(f"{key} is given twice.")
        else:
            named[key] = found.value
    return args, named
