"""`asyncrl resume` of a sweep's folder repeats the sweep's own command, which this rebuilds."""

import os
from collections.abc import Sequence

from asyncrl.config.overrides import key_of
from asyncrl.errors import ConfigError
from asyncrl.experiments import journal
from asyncrl.runs.files import absolute
from asyncrl.runs.secrets import reveal


def command_of_sweep(folder: str, more: Sequence[str]) -> list[str]:
    """Return the sweep's command with the words `more`, and change to the folder it was given
    in."""
    kept = journal.read(root := absolute(folder))
    if not kept.command:
        raise ConfigError(f"{root} does not say what made it. Give its --multirun command again.")
    try:
        os.chdir(kept.cwd)
    except OSError as error:
        raise ConfigError(
            f"The sweep was started in {kept.cwd}: {error.strerror}. Give its command again, "
            f"with run.dir={root}."
        ) from None
    more = [*more, f"run.dir={root}"]
    given = {key_of(word) for word in more if "=" in word and not word.startswith("-")}
    # That flag accepted the edits to the code that had been made then, and not later ones.
    words = [x for x in reveal(kept.command) if x != "--keep-finished"]
    return [x for x in words if "=" not in x or key_of(x) not in given] + more
