"""Watching and ending processes that are Ray actors."""

import asyncio
import contextlib

import ray
from ray.exceptions import RayError

from kvferry.cluster.liveness.heartbeat import Contact, Heartbeat
from kvferry.cluster.liveness.observer import Loss, Observer
from kvferry.cluster.tasks import spawn


def start_heartbeat(name: str) -> Heartbeat:
    """For the current actor."""
    context = ray.get_runtime_context()
    return Heartbeat(name, ray.util.get_node_ip_address(), context.get_actor_name() or "", context.namespace)


async def until_actor_lost(observer: Observer) -> Loss:
    """Ray takes up to a minute to give up a silent node. It is told of the actor at once, so that it is replaced."""
    loss = await observer.until_lost()
    if loss is Loss.SILENT:
        spawn(asyncio.to_thread(_kill, observer.contact))
    return loss


def _kill(contact: Contact) -> None:
    with contextlib.suppress(ValueError, RayError):  # it has gone already
        ray.kill(ray.get_actor(contact.actor, contact.namespace), no_restart=False)
