"""digests.txt has a hash of the weights after each batch of a repeatable run. Training writes the
file, and `rerun` reads it to find the update at which two runs began to differ."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from asyncrl.errors import writing
from asyncrl.runs.files import replacing

NAME = "digests.txt"


def of(weights: Mapping[str, Mapping[str, torch.Tensor]]) -> str:
    """Hash the state dicts of all policies, which must be on the CPU."""
    digest = hashlib.sha256()
    for tensor in (x for each in weights.values() for x in each.values()):
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def append(run: Path, updates: int, digest: str) -> None:
    with writing(run / NAME), (run / NAME).open("a", encoding="ascii") as file:
        file.write(f"{updates} {digest}\n")


def read(run: Path) -> dict[int, str]:
    """The digests by the number of updates that had been made."""
    text = (run / NAME).read_text("ascii", "replace") if (run / NAME).exists() else ""
    return {int(n): x for n, x in re.findall(r"(?m)^(\d{1,20}) ([0-9a-f]{16})$", text)}


def rewind(run: Path, updates: int) -> None:
    if kept := [f"{n} {x}\n" for n, x in read(run).items() if n <= updates]:
        with replacing(run / NAME) as file:
            file.write("".join(kept).encode())
