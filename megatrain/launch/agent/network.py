"""The meeting port, and which address and interface lead from one host to another."""

import errno
import ipaddress
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

_CONNECT_SECONDS = 4.0
_MOST_ADDRESSES = 16


class Port:
    """Keeps a port for rank 0. Raises `OSError` if it is taken.

    A socket that is bound but does not listen keeps the system from giving the port away, and
    still lets rank 0 listen on it: so there is no moment at which another job could take it.
    """

    def __init__(self, number: int | None, *, loopback: bool) -> None:
        self._held = _bound(number or 0, loopback)
        self.number: int = self._held.getsockname()[1]
        self._listener: socket.socket | None = None
        if sys.platform == "linux":
            # Two jobs that name one port could both hold it; this name only one can have.
            self._claim = socket.socket(socket.AF_UNIX)
            self._claim.bind(f"\0megatrain-port-{self.number}")
        else:
            self._held.close()

    def answer_probes(self) -> None:
        """Accept connections and close them unread, so that other hosts can try their routes."""
        self._listener = _bound(self.number, loopback=False)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=_hang_up, args=(self._listener,), daemon=True).start()

    def stop_answering(self) -> None:
        if self._listener is not None:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()


def _bound(port: int, loopback: bool) -> socket.socket:
    both = not loopback and socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1" if loopback else "", port))
    return bound


def _hang_up(listener: socket.socket) -> None:
    while True:
        try:
            listener.accept()[0].close()
        except OSError as error:
            if error.errno != errno.ECONNABORTED:
                return


def own_addresses() -> list[str]:
    """Addresses that other hosts might reach; first the one by which ssh reached this host."""
    found = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], *_interfaces()]
    parsed = (ipaddress.ip_address(address) for address in dict.fromkeys(found))
    return [str(ip) for ip in parsed if not (ip.is_loopback or ip.is_link_local)][:_MOST_ADDRESSES]


def try_routes(addresses: list[str], port: int) -> dict[str, tuple[str, str]]:
    """For each address that answers, the IP addresses of the near and the far end."""

    def ends(address: str) -> tuple[str, str] | None:
        with (
            suppress(OSError, UnicodeError),
            socket.create_connection((address, port), _CONNECT_SECONDS) as connection,
        ):
            return connection.getsockname()[0], connection.getpeername()[0]
        return None

    with ThreadPoolExecutor(len(addresses)) as pool:
        found = zip(addresses, pool.map(ends, addresses), strict=True)
    return {address: route for address, route in found if route}


def interface_towards(peer: str | None) -> str | None:
    """The interface through which this host reaches `peer`; with no peer, the loopback."""
    peer = peer or "127.0.0.1"
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((peer, 9))  # this only looks the route up: nothing is sent
        return _interfaces().get(route.getsockname()[0])
    return None


def _interfaces() -> dict[str, str]:
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
