"""A member's side of the roll call, once it has a link to the lead."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from ddplaunch import __version__
from ddplaunch.detect.interfaces import source_address
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.plan.environment import SECRET_VARIABLE
from ddplaunch.plan.members import Member
from ddplaunch.plan.rank_config import Assignment
from ddplaunch.rendezvous import sockets
from ddplaunch.rendezvous.link import Link, LinkLost, Message


async def introduce(link: Link, greeting: Message, me: Member, secret: str) -> None:
    """Each side proves that it knows the secret, which itself is never sent."""
    routes = {address: source_address(address) for address in greeting["addresses"]}
    nonce = os.urandom(16).hex()
    link.send(
        "hello",
        version=__version__,
        member=me._replace(routes=routes)._asdict(),
        proof=sockets.proof(secret, greeting["nonce"]),
        nonce=nonce,
    )
    if not sockets.is_proved(await _receive(link), secret, nonce):
        raise LaunchError(
            f"the lead and {me.host} have different secrets. "
            f"Give every host the same {SECRET_VARIABLE}."
        )


async def await_plan(link: Link, host: str, identity: str) -> Assignment:
    async def test(order: Message) -> None:
        probes = (_probe(each, host, identity, order["patience_s"]) for each in order["targets"])
        link.send("probed", failures=list(filter(None, await asyncio.gather(*probes))))

    with contextlib.ExitStack() as cleanup:
        # Tests run beside this loop, so that an error from the lead is heard at once.
        while (message := await _receive(link))["kind"] == "probe":
            cleanup.callback(asyncio.ensure_future(test(message)).cancel)
    if message["kind"] == "error":
        raise (UsageError if message["status"] == 2 else LaunchError)(message["text"])
    return Assignment.from_json(message["assignment"])


async def _receive(link: Link) -> Message:
    try:
        return await link.receive()
    except LinkLost:
        raise LaunchError(
            "the lead left during the roll call. See its log, then start again."
        ) from None


async def _probe(
    target: Sequence[Any], host: str, identity: str, patience_s: float
) -> tuple[int, str] | None:
    network, other, address, port, token = target
    try:
        link = await sockets.connect(address, port, patience_s)
        greeting = await sockets.await_greeting(link, identity)
        link.close()
        if greeting.get("token") != token:
            raise sockets.NoAnswer("is another node")
    except sockets.NoAnswer as reason:
        return network, f"from {host}, {other} at {address} port {port} {reason}"
    return None
