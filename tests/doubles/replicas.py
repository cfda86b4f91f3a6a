"""Ports for a drafter's replicas."""

from rigs.servers import free_port


def free_ports(count):
    """The first of so many in a row."""
    ports = [free_port() for _ in range(count)]
    while ports[-1] - ports[-count] != count - 1:
        ports.append(free_port())
    return ports[-count]
