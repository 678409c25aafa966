"""The OpenAI-compatible address that `agent.endpoint` gives an episode of a language model.

server.py takes HTTP requests, which requests.py checks and responses.py answers. address.py gets
each reply from the model, and calls.py turns an episode's calls into sequences to train on.
"""
