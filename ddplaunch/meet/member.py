"""A member's side of the roll call, once it has a link to the lead."""

import asyncio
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
    if greeting.get("version") != __version__:
        raise LaunchError(
            f"the lead has ddplaunch {greeting.get('version')}, {me.host} has {__version__}. "
            "Use the same Python environment on every node."
        )
    routes = {address: source_address(address) for address in greeting["addresses"]}
    nonce = os.urandom(16).hex()
    link.send(
        "hello",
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
    while True:
        message = await _receive(link)
        if message["kind"] == "plan":
            return Placement.from_json(message["placement"])
        if message["kind"] == "error":
            raise (UsageError if message["status"] == 2 else LaunchError)(message["text"])
        patience_s = message["patience_s"]
        probes = (_probe(target, host, identity, patience_s) for target in message["targets"])
        link.send("probed", failures=list(filter(None, await asyncio.gather(*probes))))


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
        link, greeting = await door.knock(address, port, identity, patience_s)
        link.close()
        if greeting.get("token") != token:
            raise door.NoAnswer("is another node")
    except door.NoAnswer as reason:
        return network, f"from {host}, {other} at {address} port {port} {reason}"
    return None
