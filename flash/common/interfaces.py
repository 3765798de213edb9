"""This computer's network interfaces."""

import socket
from ipaddress import ip_address

import psutil

from flash.core.errors import FlashError


def interface_with(address: str) -> str:
    """The name of the one that has this IP address, by which gloo and NCCL are told to use it."""
    wanted = str(ip_address(address))
    for name, addresses in psutil.net_if_addrs().items():
        own = [one.address for one in addresses if one.family in (socket.AF_INET, socket.AF_INET6)]
        if wanted in own[1:]:  # The first may be a public one.
            raise FlashError(f"{address} is not the first address of {name}, and gloo would listen on {own[0]} instead")
        if wanted in own:
            return name
    raise FlashError(f"no network interface of this machine has the address {address}")


def listen_at(address: str, port: int = 0) -> socket.socket:
    """On that IP address alone, and by default on a free port."""
    family = socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET
    return socket.create_server((address, port), family=family)
