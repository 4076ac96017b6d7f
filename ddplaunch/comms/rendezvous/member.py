"""A member's side of the rendezvous, once it has a link to the lead."""

import asyncio
import contextlib
import os

from ddplaunch import __version__
from ddplaunch.base import wire
from ddplaunch.base.errors import LaunchError, error_of_status
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import Greeting, Hello, Met, Probe, Refusal, Welcome
from ddplaunch.comms.rendezvous import sockets
from ddplaunch.comms.rendezvous.link import Link, LinkLost
from ddplaunch.comms.rendezvous.probe import run_probe
from ddplaunch.detect.interfaces import source_address
from ddplaunch.plan.environment import SECRET_VARIABLE
from ddplaunch.plan.members import Member


async def introduce(link: Link, greeting: Greeting, me: Member, secret: str) -> None:
    """Each side proves that it knows the secret, which itself is never sent."""
    routes = {address: source_address(address) for address in greeting.addresses or ()}
    member = wire.encode(me._replace(routes=routes)).decode()
    proof, nonce = sockets.proof(secret, greeting.nonce), os.urandom(16).hex()
    link.send(Hello(protocol.VERSION, __version__, me.host, member, proof, nonce))
    answer = await receive(link)
    if not isinstance(answer, Welcome) or not sockets.is_proved(answer.proof, secret, nonce):
        raise LaunchError(
            f"the lead and {me.host} have different secrets. "
            f"Give every host the same {SECRET_VARIABLE}."
        )


async def attach_lifeline(link: Link, me: Member, secret: str, identity: str) -> None:
    try:
        address, port = link.socket.getpeername()[:2]
        second = await sockets.connect(address, port, sockets.ANSWER_S)
        greeting = await sockets.await_greeting(second, identity)
    except (OSError, sockets.NoAnswer):
        return  # the lead is leaving, and the link says why
    second.send(protocol.LifelineOf(me.token, sockets.proof(secret, greeting.nonce)))
    link.lifeline = second.into_lifeline()


async def await_meeting(link: Link, host: str, identity: str) -> Met:
    async def test(probe: Probe) -> None:
        link.send(await run_probe(probe, host, identity))

    with contextlib.ExitStack() as cleanup:
        # Tests run beside this loop, so that an error from the lead is heard at once.
        while isinstance(message := await receive(link), Probe):
            cleanup.callback(asyncio.ensure_future(test(message)).cancel)
    if isinstance(message, Refusal):
        raise error_of_status(message.status, message.text)
    assert isinstance(message, Met)
    return message


async def receive(link: Link) -> object:
    try:
        return await link.receive()
    except LinkLost:
        raise LaunchError(
            "the lead left during the roll call. See its log, then start again."
        ) from None
