"""Keeps a target's sockets in step with the drafters that its flags and DNS name."""

from __future__ import annotations

import logging

from spectre.link.endpoints import Directory
from spectre.link.transport import Dealer, LinkError
from spectre.target.fleet import Fleet

logger = logging.getLogger(__name__)


class Connections:
    def __init__(self, directory: Directory, dealer: Dealer, fleet: Fleet) -> None:
        self._dealer = dealer
        self._fleet = fleet
        self._open: dict[str, tuple[str, int]] = {}  # address -> (endpoint, peer)
        self._failed: set[str] = set()
        self.directory = directory

    def refresh(self) -> None:
        wanted = self.directory.current()
        for address, (endpoint, peer) in list(self._open.items()):
            # The same drafter may become reachable over IPC; that is no reason to drop its KV.
            moved = wanted.get(address) != endpoint and not self._fleet.drafters[peer].sequences
            if moved or address not in wanted:
                self._dealer.disconnect(peer)
                self._fleet.remove(peer)
                del self._open[address]
        for address, endpoint in wanted.items():
            if address not in self._open:
                self._connect(address, endpoint)

    def _connect(self, address: str, endpoint: str) -> None:
        try:
            peer = self._dealer.connect(endpoint)
        except LinkError as error:
            if address not in self._failed:
                self._failed.add(address)
                logger.warning("%s", error)
            return
        self._open[address] = endpoint, peer
        self._fleet.add(peer, address)
