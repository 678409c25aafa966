"""Cuts envpool down to Atari and classic control, and takes the web pages out of TensorBoard."""

import re
import zipfile
from pathlib import Path

FAMILIES = "atari", "classic_control"
CUTS = {
    "envpool": rf"envpool/([^/]+|({'|'.join(FAMILIES)}|python)/.+)",
    "envpool_assets": r"envpool_assets/([^/]+|atari/.+)",
    "tensorboard": r"tensorboard/(?!webfiles\.zip).+",
}
"""The files of each wheel that are kept, beside its metadata."""


def cut(wheel: Path) -> None:
    kept = re.compile(rf"{CUTS[wheel.name.partition('-')[0]]}|[^/]+\.dist-info/.+")
    with zipfile.ZipFile(wheel) as whole:
        files = [(x, whole.read(x)) for x in whole.infolist() if kept.fullmatch(x.filename)]
    with zipfile.ZipFile(wheel, "w") as small:
        for entry, content in files:
            if entry.filename == "envpool/entry.py":  # It imports every family.
                content = "".join(f"import envpool.{x}.registration\n" for x in FAMILIES).encode()
            elif entry.filename.endswith(".dist-info/RECORD"):
                content = "".join(f"{x.filename},,\n" for x, _ in files).encode()
            small.writestr(entry, content, zipfile.ZIP_DEFLATED)
