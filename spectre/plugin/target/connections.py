"""Keeps a target's sockets in step with its drafters: those that are named, and their replicas."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from spectre.link.endpoints import Directory
from spectre.link.orders import Refusal
from spectre.link.transport import MAX_PEERS, Dealer, LinkError
from spectre.settings import parse_address
from spectre.target.drafter import NO_WELCOME
from spectre.target.fleet import Fleet

logger = logging.getLogger(__name__)


class Connections:
    def __init__(self, directory: Directory, dealer: Dealer, fleet: Fleet) -> None:
        self._dealer = dealer
        self._fleet = fleet
        self._open: dict[str, tuple[str, int]] = {}  # address -> (endpoint, peer)
        self._failed: set[str] = set()
        self._strangers: dict[str, str] = {}
        self._misplaced: set[str] = set()
        self.directory = directory

    def refresh(self) -> None:
        self.directory.follow_replicas(self._read_replicas())
        wanted, listed_by = self.directory.with_listers()
        for address, (endpoint, peer) in list(self._open.items()):
            # The same drafter may become reachable over IPC; that is no reason to drop its KV.
            drafter = self._fleet.drafters[peer]
            # Nor is the loss of its socket's folder, where TCP cannot take over.
            stays = drafter.sequences or (drafter.connected and self.directory.same_user)
            if address not in wanted or (wanted[address] != endpoint and not stays):
                self._dealer.disconnect(peer)
                self._fleet.remove(peer)
                del self._open[address]
        for address, endpoint in wanted.items():
            if address not in self._open:
                self._connect(address, endpoint)
        for address, (_, peer) in self._open.items():
            self._fleet.drafters[peer].replica_of = listed_by.get(address)
        self._report_strangers()

    def change(self, added: Sequence[str], removed: Sequence[str]) -> list[str]:
        """Makes every change or none, and returns what now holds."""
        directory, new = self.directory, [text for text in added if not self._has(text)]
        for text in removed:
            self._check_removal(text, removed)
        if both := set(added) & set(removed):
            raise Refusal(f"{min(both)} is both added and removed; drop one")
        if new and len(directory.named()) + len(new) - len(removed) > MAX_PEERS:
            raise Refusal(f"a target can have {MAX_PEERS} drafters; remove some first")
        directory.change([*map(parse_address, added)], [*map(parse_address, removed)])
        self.refresh()
        outcomes = [f"drafter {text} {'is added' if text in new else 'was there already'}" for text in added]
        outcomes += [f"drafter {text} is removed" for text in removed]
        return outcomes if directory.named() else [*outcomes, "no drafter is left"]

    def _read_replicas(self) -> dict[str, Sequence[int]]:
        """A named drafter may point only at the ports next to its own, on its own host."""
        replicas: dict[str, Sequence[int]] = {}
        for address, (_, peer) in self._open.items():
            drafter = self._fleet.drafters[peer]
            if drafter.welcome is NO_WELCOME or drafter.replica_of is not None:
                continue
            others = tuple(drafter.welcome.replicas)
            ports = sorted([parse_address(address)[1], *others])
            is_in_a_row = ports == list(range(ports[0], ports[0] + len(ports)))
            replicas[address] = others if is_in_a_row else ()
            if not (is_in_a_row or address in self._misplaced):
                self._misplaced.add(address)
                logger.warning(
                    "SPECTRE drafter %s lists replicas that are not next to that port, as happens behind a "
                    "port mapping; name each replica in --spectre-drafters",
                    address,
                )
        return replicas

    def _report_strangers(self) -> None:
        """They are never dialled, so no event of the link tells of them."""
        before, self._strangers = self._strangers, self.directory.strangers
        for address in self._open.keys() & {*before, *self._strangers}:
            drafter = self._fleet.drafters[self._open[address][1]]
            if not drafter.connected:
                drafter.fault = self._strangers.get(address)

    def _has(self, text: str) -> bool:
        return self.directory.has(parse_address(text))

    def _check_removal(self, text: str, removed: Sequence[str]) -> None:
        if name := self.directory.lister_of(parse_address(text), [*map(parse_address, removed)]):
            raise Refusal(f"{text} is a replica of {name}; remove that too, and all its replicas go with it")
        if name := self.directory.name_behind(parse_address(text)):
            raise Refusal(f"{text} is an address of {name}; remove that name, or drain this one drafter")
        if not self._has(text):
            known = ", ".join(self.directory.named()) or "none"
            raise Refusal(f"{text} is not a drafter of this target, which has {known}")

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
