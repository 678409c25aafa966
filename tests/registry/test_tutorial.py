import re
import socket
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def script(page):
    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", (DOCS / page).read_text()))
    return commands.replace("stop.steps=30_000", "stop.steps=2000")


@pytest.mark.slow
def test_the_publishing_tutorial_can_be_followed(shell, tmp_path):
    page = "tutorials/publishing.md"
    code, name = re.search(r"(?s)```python\n(# (\S+)\n.*?)```", (DOCS / page).read_text()).groups()
    (tmp_path / name).write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        commands = script(page).replace("8321", str(free.getsockname()[1]))
    output = shell("bash", "-ec", f"trap 'kill $!' EXIT\n{commands}").stdout
    assert "That would have run" in output and "is a re-run of" in output
    assert output.count("Mean return") == 2 and "Published training" in output


@pytest.mark.slow
def test_the_commands_of_the_tracking_page_work(shell, tmp_path):
    shell("bash", "-ec", script("tracking.md"))
    assert len((tmp_path / "sweep.csv").read_text().splitlines()) == 3
    assert (tmp_path / "sweep.png").exists()
