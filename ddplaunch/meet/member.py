"""A member's side of the roll call, once it has a link to the lead."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from ddplaunch import __version__
from ddplaunch.detect.network import source_address
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.meet import door
from ddplaunch.meet.link import Link, LinkLost, Message
from ddplaunch.plan.environment import SECRET_VARIABLE
from ddplaunch.plan.roll import Member
from ddplaunch.plan.seats import Placement


async def introduce(link: Link, greeting: Message, me: Member, secret: str) -> None:
    """Each side proves that it knows the secret, which itself is never sent."""
    routes = {address: source_address(address) for address in greeting["addresses"]}
    nonce = os.urandom(16).hex()
    link.send(
        "hello",
        version=__version__,
        member=me._replace(routes=routes)._asdict(),
        proof=door.proof(secret, greeting["nonce"]),
        nonce=nonce,
    )
    if not door.is_proved(await _receive(link), secret, nonce):
        raise LaunchError(
            f"the lead and {me.host} have different secrets. "
            f"Give every host the same {SECRET_VARIABLE}."
        )


async def await_plan(link: Link, host: str, identity: str) -> Placement:
    async def test(order: Message) -> None:
        probes = (_probe(each, host, identity, order["patience_s"]) for each in order["targets"])
        link.send("probed", failures=list(filter(None, await asyncio.gather(*probes))))

    with contextlib.ExitStack() as cleanup:
        # Tests run beside this loop, so that an error from the lead is heard at once.
        while (message := await _receive(link))["kind"] == "probe":
            cleanup.callback(asyncio.ensure_future(test(message)).cancel)
    if message["kind"] == "error":
        raise (UsageError if message["status"] == 2 else LaunchError)(message["text"])
    return Placement.from_json(message["placement"])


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
        link = await door.knock(address, port, patience_s)
        greeting = await door.await_greeting(link, identity)
        link.close()
        if greeting.get("token") != token:
            raise door.NoAnswer("is another node")
    except door.NoAnswer as reason:
        return network, f"from {host}, {other} at {address} port {port} {reason}"
    return None
