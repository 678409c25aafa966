import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_settings.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run scripts/write_settings.py."


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_python_of_a_page_runs(shell, tmp_path, page):
    """A block that starts with a file's name is saved, and the page's command for it is run."""
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+)\.py\n", code):
            (tmp_path / f"{named[1]}.py").write_text(code)
            command = next(x for x in blocks(page, "sh") if f"={named[1]}." in x and " train " in x)
            assert "Finished" in shell("sh", "-c", f"{command.strip()} stop.steps=2000").stdout
        else:
            assert shell("python", "-c", code).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert f"#-{anchor}\n" in target.read_text().lower().replace(" ", "-")
