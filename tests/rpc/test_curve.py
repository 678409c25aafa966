"""What the transport between machines adds."""

import asyncio
import contextlib

import pytest
import uvloop
import zmq
import zmq.asyncio

from asyncrl.rpc import curve
from asyncrl.rpc.directory import Directory


@pytest.mark.parametrize("peer", ["no key", "only the public key", "the key", "too large"])
def test_only_a_peer_with_the_key_is_served(tmp_path, monkeypatch, peer):
    curve.make_key(tmp_path)
    monkeypatch.setattr(curve, "MOST_BYTES", 10_000)

    async def main():
        heard, replies = [], asyncio.Queue()
        with contextlib.closing(curve.CurveZeroMQ(tmp_path, "lo", 5)) as transport:

            def echo(message, reply):
                heard.append(bytes(message[0]))
                reply(message)

            listener = transport.listen("echo", echo)
            with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as stranger:
                own = (
                    zmq.curve_keypair()
                    if "only" in peer
                    else (transport._public, transport._secret)
                )
                if peer != "no key":
                    stranger.curve_publickey, stranger.curve_secretkey = own
                    stranger.curve_serverkey = transport._public
                stranger.linger = 0
                stranger.connect(Directory(tmp_path).look_up("echo"))
                stranger.send(b"x" * 20_000 if peer == "too large" else b"stranger")
                served = await stranger.poll(10_000 if peer == "the key" else 700)
            member = transport.connect("echo", replies.put_nowait, lambda: None)
            member.send([b"member"])
            await replies.get()
            member.close()
            listener.close()
        return bool(served), heard

    served = peer == "the key"
    assert uvloop.run(main()) == (served, [b"stranger"] * served + [b"member"])
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
