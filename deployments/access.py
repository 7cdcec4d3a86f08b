"""The API key."""

import hmac
import ipaddress
import logging
import os
import socket

import psutil

from kvferry.engine.errors import InvalidRequest

VARIABLE = "KVFERRY_API_KEY"

logger = logging.getLogger(__name__)


class ApiKey:
    """From the environment, so that it is in no config that Ray stores or shows."""

    def __init__(self) -> None:
        self._key = os.fsencode(os.environ.get(VARIABLE, "").strip())

    def check(self, authorization: str, x_api_key: str = "") -> None:
        """Either header may hold it: Anthropic's clients can send both, with a placeholder in one."""
        scheme, _, token = authorization.partition(" ")
        given = [token if scheme.lower() == "bearer" else "", x_api_key]
        matches = [hmac.compare_digest(each.encode(errors="replace").strip(), self._key) for each in given]
        if self._key and not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise InvalidRequest(message, code="invalid_api_key")

    def warn_if_exposed(self) -> None:
        """Whatever the HTTP host is: Serve binds its gRPC ports to every interface."""
        addresses = [each for card in psutil.net_if_addrs().values() for each in card]
        own = [each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)]
        if not self._key and (outer := [each for each in own if not ipaddress.ip_address(each).is_loopback]):
            logger.warning(
                "There is no API key, and Ray Serve listens on every interface, so any host that reaches %s can use "
                "this server. Set %s or pass --api-key.",
                outer[0],
                VARIABLE,
            )
