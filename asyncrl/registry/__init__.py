"""Publishing, pulling and re-running runs, and code and agents from git repositories.

Nothing is imported here, so that the commands that only move files need no torch.
"""
