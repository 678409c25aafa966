"""A trained policy: loading, evaluating, recording and exporting it."""
