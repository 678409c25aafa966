"""Data-parallel Learners."""
