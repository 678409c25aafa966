"""Runs code and loads agents from git repositories. repo.py has the public class `Repo`."""
