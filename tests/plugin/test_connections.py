"""A target follows a host name whose addresses change, as a headless Service's do."""

import time

from rigs.servers import eventually, free_port
from spectre.link.endpoints import Directory
from spectre.link.transport import Dealer, Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.target.connections import Connections
from spectre.target.fleet import Fleet


def test_drafters_come_and_go_with_the_names_addresses():
    port, addresses = free_port(), ["127.0.0.2"]

    def resolve(host, port, type):
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    directory = Directory([("drafters.test", port)], resolve, interval=0.02)
    with Router([f"tcp://127.0.0.2:{port}"]), Router([f"tcp://127.0.0.3:{port}"]), Dealer() as dealer:
        fleet = Fleet(dealer, time.monotonic, Vocabulary("0" * 16), 10)
        connections = Connections(directory, dealer, fleet)

        def connected():
            connections.refresh()
            fleet.poll()
            return sorted(d.address.removesuffix(f":{port}") for d in fleet.drafters.values() if d.connected)

        for wanted in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):
            addresses[:] = wanted
            assert eventually(lambda: connected() == addresses)
    directory.close()
