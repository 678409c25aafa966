"""Code and agents from git repositories."""
