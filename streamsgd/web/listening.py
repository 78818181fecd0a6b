"""Where a server listens, and so who can reach it."""

import errno
import ipaddress
import os
import socket

from streamsgd.errors import StreamsgdError, UsageError, quoted

_BACKLOG = 2048


def is_loopback(host: str) -> bool:
    """No name is looked up: whoever owns it could point it elsewhere a moment later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(host_header: str) -> bool:
    """False for a page elsewhere that has pointed its own name at this machine."""
    name, bracket, _ = host_header.removeprefix("[").partition("]")
    return is_loopback(name if bracket else name.partition(":")[0])


def listen(host: str, port: int, port_option: str = "--port") -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except socket.gaierror, UnicodeError:
        raise UsageError(f"{quoted(host)} is no address of this machine.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"Port {port} is taken on {host}. Choose another with {port_option}."
        else:
            problem = f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}."
        raise StreamsgdError(problem) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
