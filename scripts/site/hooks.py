"""MkDocs hooks: the home page, the source files that pages link to, and the API reference.

Pages link to files by their paths in the repository, so they can be read there too.
"""

import json
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import asyncrl

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
FROM_ROOT = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".sh": "sh", "": "sh"}
TOPICS = {
    "api": "Training",
    "policy": "Training",
    "runs": "Training",
    "loops": "Loops",
    "data": "Data",
    "learners": "Learners",
    "settings": "Learners",
    "algorithms": "Algorithms",
    "models": "Models",
    "rpc": "Remotes",
    "launch": "Remotes",
    "replay": "Replay",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(address: str, content: str) -> None:
        files.append(File.generated(config, address, content=content))

    for address, path in FROM_ROOT.items():
        add(address, path.read_text())
    sources = set((ROOT / "examples").rglob("*.py"))
    for page in files.documentation_pages():
        targets = (_target(page, link) for link in LINK.findall(page.content_string))
        sources.update(path for path in targets if path.is_file() and DOCS not in path.parents)
    names = sorted(str(path.relative_to(ROOT)) for path in sources - {*FROM_ROOT.values()})
    for name in names:
        text = (ROOT / name).read_text()
        add(f"source/{name}.md", _listing(Path(name), text))
        add(f"source/{name}", text)
    items = "".join(f"- [`{name}`]({name}.md)\n" for name in names)
    add("source/index.md", f"# Source files\n\nThe examples, and what pages link to.\n\n{items}")
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown

    def relink(link: re.Match[str]) -> str:
        if not (target := _target(page.file, link[0])).is_file():
            return link[0]  # It is code, or a broken link that MkDocs will report.
        return os.path.relpath(_in_site(target), (DOCS / page.url).parent)

    return LINK.sub(relink, markdown).replace("<!-- asyncrl.__all__ -->", _api())


def _target(page: File, link: str) -> Path:
    folder = ROOT if page.src_uri in FROM_ROOT else (DOCS / page.src_uri).parent
    return (folder / link).resolve()


def _in_site(path: Path) -> Path:
    for address in (address for address, source in FROM_ROOT.items() if source == path):
        return DOCS / address
    return path if DOCS in path.parents else DOCS / f"source/{path.relative_to(ROOT)}.md"


def _listing(path: Path, text: str) -> str:
    return (
        f"---\nsearch:\n  exclude: true\n---\n# {path}\n\n"
        f'<a class="md-button" href="{path.name}" download="{path.name}">Download</a>\n\n'
        f"````{LANGUAGES.get(path.suffix, 'text')}\n{text}````\n"
    )


def _api() -> str:
    public = {name: getattr(asyncrl, name) for name in asyncrl.__all__}
    sections = dict.fromkeys(TOPICS.values(), "")
    for name, value in public.items():
        package = value.__module__.split(".")[1]
        options = {"inherited_members": _from_private_bases(value, list(public.values()))}
        topic = "Training" if name == "evaluate" else TOPICS.get(package, package.title())
        sections[topic] = sections.get(topic, "") + (
            f"::: {value.__module__}.{name}\n    options: {json.dumps(options)}\n\n"
        )
    return "".join(f"## {topic}\n\n{entries}" for topic, entries in sections.items())


def _from_private_bases(value: object, public: list[object]) -> list[str]:
    """What a class inherits, and the page would show nowhere else."""
    names = []
    for base in getattr(value, "__mro__", [])[1:]:
        if base in public or not base.__module__.startswith("asyncrl."):
            break
        names += [*vars(base).get("__annotations__", {}), *vars(base)]
    return [name for name in names if not name.startswith("_") and name != "Config"]
