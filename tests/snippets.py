"""Stands in for `asyncrl` and `python` in the snippets of the docs, to make them cheap.

    python tests/snippets.py serve SOCKET                  imports torch once, and forks for each:
    python tests/snippets.py asyncrl|python SOCKET ARGS

A command keeps its own settings, except that it runs in one process and stops after about a batch.
"""

import json
import os
import re
import runpy
import socket
import sys
import traceback
from pathlib import Path

FEW_EPISODES = 2


def limits(command, given):
    """Settings that cut short a `train` or a `resume`, whose own are in the text `given`."""
    if "launcher=slurm" in given:
        return {"slurm.dry_run": True}
    if command == "resume":
        return {"stop.steps": 2100}
    short = {"launcher": "inline", "stop.steps": 1050, "eval.episodes": 1, "eval.max_steps": 20}
    if "grpo" in given:
        algo = {"algo.batch_size": 2, "algo.group_size": 2, "algo.max_reply_tokens": 2}
        return short | algo | {"stop.steps": 2, "algo.max_lag": 0, "algo.max_tokens": 256}
    if "alphazero" in given:
        return short | {"stop.steps": 64, "algo.train_every": 64, "algo.simulations": 2}
    if re.search(r"\b(iql|td3bc)\b", given):
        return short | {"algo.batch_size": 66}
    if re.search(r"\b(dqn|ddpg|td3|sac|redq|tqc|crossq|xqc|droq)\b", given):
        return short | {"stop.steps": 72, "algo.learning_starts": 64, "algo.batch_size": 8}
    return short


def run_asyncrl(command, *words):
    from asyncrl.cli.main import main

    more = []
    if "launcher=slurm" not in words and re.search(r"actors.processes=\d\d", " ".join(words)):
        more = ["--cfg"]  # It is for a larger machine, so only its settings are checked.
    elif command == "resume" and Path(words[0], "sweep.json").exists():
        pass  # It has the limits of the command that made it.
    elif command in ("train", "resume", "tune", "pbt"):
        more = [f"{key}={value}" for key, value in limits(command, " ".join(words)).items()]
        more += {"tune": ["--trials=2", "--seeds=1"], "pbt": ["--generations=2"]}.get(command, [])
    elif command in ("eval", "record"):
        more = [f"--episodes={FEW_EPISODES}"]
    sys.argv = ["asyncrl", command, *words, *more]
    main()


def run_python(script, *words):
    import asyncrl

    train, resume, evaluate = asyncrl.train, asyncrl.resume, asyncrl.evaluate
    asyncrl.train = lambda *args, **keys: train(*args, **keys | limits("train", str(args)))
    asyncrl.resume = lambda *args, **keys: resume(*args, **keys | limits("resume", ""))
    asyncrl.evaluate = lambda run, episodes=0, **keys: evaluate(run, FEW_EPISODES, **keys)
    sys.argv = [script, *words, *["--quick"] * (script == "scheduling.py")]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def answer(connection):
    """In a fork, as if it were the process that asked. Gives the exit code."""
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    program, words, folder, environment = json.loads(connection.makefile().readline())
    os.chdir(folder)
    os.environ.update(environment)
    try:
        {"asyncrl": run_asyncrl, "python": run_python}[program](*words)
    except SystemExit as end:
        return int(bool(end.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(address):
    sys.path.pop(0)  # This folder's modules would hide a snippet's.
    import asyncrl.cli.commands  # noqa: F401

    server = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        with server.accept()[0] as connection:
            if not os.fork():
                code = answer(connection)
                sys.stdout.flush()
                connection.send(bytes([code]))
                os._exit(0)
            os.wait()


def ask(program, address, *words):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        request = [program, words, str(Path.cwd()), dict(os.environ)]
        connection.sendall(json.dumps(request).encode() + b"\n")
        return (connection.recv(1) or b"\1")[0]


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1] == "serve" else ask(*sys.argv[1:]))
