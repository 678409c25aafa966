"""The `asyncrl` command. main.py is the entry point, and arguments.py declares every command."""
