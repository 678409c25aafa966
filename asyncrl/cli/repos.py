"""The commands `asyncrl repo list` and `asyncrl repo run`, for the code of a git repository."""

import json
from argparse import Namespace
from typing import Any

from asyncrl.cli.tables import plain, print_table
from asyncrl.config import overrides
from asyncrl.errors import ConfigError
from asyncrl.registry.repos.repo import Repo


def run_repo_list(arguments: Namespace) -> None:
    repo = Repo(arguments.source, arguments.ref, components=arguments.components)
    if arguments.json:
        print(json.dumps(repo.components))
    else:
        print(plain(f"{repo.url} at {repo.commit}"))
        rows = []
        for name, x in repo.components.items():
            versions = " ".join(x.get("versions", ()))
            rows.append([name, x.get("class") or x["script"], versions, x.get("about", "")])
        print_table(["name", "class or script", "versions", "about"], rows)
    if arguments.save:
        repo.save_components(arguments.save)


def run_repo_run(arguments: Namespace) -> None:
    options = {key: getattr(arguments, key) for key in ("components", "venv", "trust")}
    repo = Repo(arguments.source, arguments.ref, **options)
    is_script = not repo._component(arguments.name).cls
    args, named = _arguments(arguments.arguments, is_script)
    place = named.pop("run", {})
    if arguments.call:
        method_args, method_named = _arguments(arguments.call[1:])
        place |= method_named.pop("run", {})
        built = repo.build(arguments.name, *args, **named)
        run = built.call(arguments.call[0], *method_args, run=place, **method_named)
    else:
        run = repo.run(arguments.name, *args, run=place, **named)
    summary = run.summary
    line = f"Finished in {summary['seconds']:,.1f} s"
    if "env_steps" in summary:
        line += (
            f": {plain(summary['env_steps'])} steps, mean return {plain(summary['return_mean'])}"
        )
    print(f"{line}.")
    print(f"Tracked as run {run.id}, in {run.dir}.")


def _arguments(words: list[str], is_script: bool = False) -> tuple[list[object], dict[str, Any]]:
    """Values by position, and `key=value` by name, both typed as overrides are.

    A script gets text, so a number that would read otherwise, such as 1.10, stays as it was typed.
    """
    args, named = [], dict[str, object]()
    for word in words:
        key, equals, text = word.partition("=")
        if key.startswith("run."):
            named = overrides.apply(named, overrides.parse([word])[0])
            continue
        if equals and key == "run":
            raise ConfigError("run is for the tracked run's place. Write run.dir= or run.name=.")
        text = text if equals else word
        ((found,),) = overrides.parse([f"value={text}"])
        value = found.value
        if is_script and type(value) in (int, float) and str(value) != text:
            value = text
        if not equals:
            args.append(value)
        elif key in named:
            raise ConfigError(f"{key} is given twice.")
        else:
            named[key] = value
    return args, named
