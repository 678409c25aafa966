"""Runs a script with the checkout and a folder of wheels, beside this Python's own torch.

python scripts/gpu/offline.py WHEELS SCRIPT [ARGUMENT ...]

It needs no registry and only the standard library, and changes none of this Python's packages.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / ".bench" / "site-packages"
"""Under another name, a run would take its packages for the user's own code, and copy them."""
# Python reads no .pth file on PYTHONPATH, and an editable install is one.
_CUSTOMIZE = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"


def pip(*words: object, env: dict[str, str] | None = None) -> str:
    options = "--quiet", "--no-index", "--no-deps", "--root-user-action=ignore"
    command = [sys.executable, "-m", "pip", "--isolated", "install", *options, *map(str, words)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}pip could not install the wheels. Run `make wheels` again.")
    return result.stdout


def check(requirements: Path) -> None:
    if not requirements.is_file():
        sys.exit(f"{requirements} is missing. Run `make wheels` on a machine with a registry.")
    theirs, own = requirements.read_text().split()[2], "{}.{}".format(*sys.version_info)
    if theirs != own:
        sys.exit(
            f"{requirements.parent} is for Python {theirs}, but {sys.executable} is {own}. Run "
            f"`make wheels WHEELS_PYTHON={own}`, give another PYTHON, or remove that folder."
        )
    # Asking every finder for pip would break this process's later imports of setuptools.
    if missing := [x for x in ("torch", "numpy", "pip") if not PathFinder.find_spec(x)]:
        sys.exit(
            f"{sys.executable} lacks {' and '.join(missing)}, which the wheels do not bring. Give "
            f"another PYTHON, or remove {requirements.parent} to install from a registry."
        )


def install(wheels: Path, site: Path) -> dict[str, str]:
    """Gives the variables with which this Python and its children find what was installed."""
    check(requirements := wheels / "requirements.txt")
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Or every import would compile.
    for name, folder in ("PYTHONPATH", site), ("PATH", site / "bin"):
        variables[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    inputs = sys.executable, ROOT, requirements.read_text(), sorted(wheels.iterdir())
    stamp = site / hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists():
        if site.exists():
            shutil.rmtree(site)
        # With --target, pip would ignore what the machine has, so it is asked that first.
        report = pip("--dry-run", "--report=-", "--find-links", wheels, "-r", requirements)
        urls = [x["download_info"]["url"] for x in json.loads(report)["install"]]
        if urls:
            pip("--no-compile", "--target", site, *urls)
        # Without --upgrade, pip would keep the wheels' folder of commands, which lacks ours.
        pip("--no-build-isolation", "--target", site, "--upgrade", "-e", ROOT, env=variables)
        (site / "sitecustomize.py").write_text(_CUSTOMIZE)
        stamp.touch()
        print(f"Installed the checkout and {len(urls)} wheels in {site}.", flush=True)
    return variables


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], install(Path(sys.argv[1]), SITE))
