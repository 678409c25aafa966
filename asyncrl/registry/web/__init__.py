"""The web registry: its server, pages and client."""
