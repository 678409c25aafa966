"""Objects behind RPC. Knows nothing of RL."""

from asyncrl.rpc.remote import Handle, Remote, remote

__all__ = ["Handle", "Remote", "remote"]
