"""Fetches one commit of a git repository into a cached archive for `Repo`. None of it is run."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs import index
from asyncrl.runs.files import absolute, exclusively, replacing
from asyncrl.runs.provenance import public_url
from asyncrl.runs.secrets import scrub


def url_of(source: str) -> str:
    """Turn a folder, a URL or GitHub's `owner/name` into an address that git can fetch."""
    if source and absolute(source).is_dir():
        return str(absolute(source).resolve())
    if re.fullmatch(r"\w[\w-]*/[\w.-]+", source):
        return f"https://github.com/{source}"
    if not re.match(r"(https?|ssh|git|file)://|(\w[\w.-]*@)?\w[\w.-]*:[^:]", source):
        raise ConfigError(f"{scrub(source)} is no folder, git URL or GitHub owner/name.")
    return source


def fetch(url: str, ref: str | None) -> tuple[str, Path]:
    """Return the commit's id and its archive. A full id that is cached needs no network."""
    if not shutil.which("git"):
        raise ConfigError("Code from a repository needs git, which is not on the PATH.")
    cache = index.home() / "repos" / hashlib.sha256(public_url(url).encode()).hexdigest()[:16]
    with exclusively(cache):
        if re.fullmatch("[0-9a-f]{40,64}", ref or "") and (cache / f"{ref}.tar.gz").exists():
            return str(ref), cache / f"{ref}.tar.gz"
        _git(cache, "init", "--bare", "--quiet")
        (cache / "info").mkdir(exist_ok=True)
        (cache / "info/attributes").write_text("* -export-ignore -export-subst -filter\n")
        refs = "+HEAD:refs/default", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"
        options = "--quiet", "--prune", "--update-shallow", "--no-write-fetch-head"
        if (result := _git(cache, "fetch", *options, "--", url, *refs)).returncode:
            cause = " ".join(result.stderr.decode(errors="replace").split())
            raise ConfigError(
                f"{public_url(url)} cannot be fetched: {scrub(cause.replace(url, public_url(url)))}"
            )
        wanted = f"{ref if ref and ref != 'HEAD' else 'refs/default'}^{{commit}}"
        commit = _git(cache, "rev-parse", "--verify", "--end-of-options", wanted).stdout.decode()
        if not (commit := commit.strip()):
            listing = "for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/tags"
            known = _git(cache, *listing).stdout.decode(errors="replace").split()
            raise ConfigError(f"{public_url(url)} has no commit {ref}. {suggest(ref, known)}")
        if not (archive := cache / f"{commit}.tar.gz").exists():
            command = ["git", f"--git-dir={cache}", "archive", "--format=tar.gz", commit]
            with replacing(archive) as file:
                subprocess.run(command, stdout=file, check=True)
        return commit, archive


def _git(cache: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    env = {"GIT_TERMINAL_PROMPT": "0"} | dict(os.environ)
    return subprocess.run(["git", f"--git-dir={cache}", *words], capture_output=True, env=env)
