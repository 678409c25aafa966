"""Pretrained language models. Each file imports transformers only where it is used."""
