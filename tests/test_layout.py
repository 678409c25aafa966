import ast
from pathlib import Path

import cloudpickle
import pytest

import asyncrl

PACKAGE = Path(asyncrl.__file__).parent
DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit", "_current_frames"}


def test_private_names_of_other_libraries_are_used_in_one_file():
    # child.py runs where asyncrl is not installed.
    files = [x for x in PACKAGE.rglob("*.py") if x.name != "internals.py"]
    files.remove(PACKAGE / "registry/repos/child.py")
    used, ours = set(), set(DOCUMENTED)
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Attribute):
            (ours if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.ImportFrom | ast.alias):
            used.add(getattr(node, "module", None) or node.name)
    parts = {part for name in used for part in name.split(".")}
    assert {x for x in parts - ours if x.startswith("_") and not x.startswith("__")} == set()


def test_a_subclass_that_names_its_config_and_model_can_be_sent_to_a_process():
    class Typed(asyncrl.PPO["Typed.Config"]):
        class Config(asyncrl.PPO.Config):
            weight: float = 0.5

    assert cloudpickle.loads(cloudpickle.dumps(Typed)).Config().weight == 0.5


@pytest.mark.slow
def test_a_type_checker_knows_the_config_and_the_model_of_a_subclass(shell):
    (shell.folder / "typed.py").write_text(
        "import asyncrl\n"
        "class Net(asyncrl.ActorCritic):\n"
        "    width: int\n"
        "class Mine(asyncrl.PPO['Mine.Config', Net]):\n"
        "    class Config(asyncrl.PPO.Config):\n"
        "        penalty: float = 0.1\n"
        "    def look(self) -> None:\n"
        "        reveal_type((self.config.penalty, self.modules['default'].width))\n"
        "class Plain(asyncrl.SAC):\n"
        "    def look(self) -> None:\n"
        "        reveal_type((self.config.critics, self.modules['default'].action_size))\n"
    )
    output = shell("mypy", "typed.py", "--follow-imports=silent").stdout.replace("builtins.", "")
    assert "tuple[float, int]" in output and "tuple[int, int]" in output
