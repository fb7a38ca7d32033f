"""Runs cases on the nodes of a Ray cluster. On each node one actor holds a `Machine`."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from dispatcher.errors import DispatcherError, InputError, UnsupportedError, how_to_install
from dispatcher.validation.machine import Findings, Machine, Offer, Settings
from dispatcher.validation.report import Outcome

_ATTEMPTS = 4
_OPEN_SECONDS = 180
_MAX_SLOTS = 1000


@dataclass(eq=False)
class _Node:
    info: dict[str, Any]
    actor: Any = None
    offer: Offer | None = None
    busy: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Fleet:
    """Has the methods of a `Machine`."""

    def __init__(self, address: str, settings: Settings) -> None:
        try:
            import ray
        except ImportError:
            raise UnsupportedError(f"a fleet needs Ray: {how_to_install('ray')}") from None
        self._ray, self._settings = ray, settings
        self._nodes: list[_Node] = []
        self._targets: list[str] = []
        self._changed = threading.Condition()
        self._aborted = False
        self.notes: list[str] = []
        self._connected = not ray.is_initialized()
        if self._connected:
            _check_address(address)
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
                raise InputError(f"cannot connect to Ray at {address}: {error}") from None
        elif address not in ("auto", current := ray.get_runtime_context().gcs_address):
            raise InputError(
                f"the Ray address is {address!r}, but this process is connected to {current} already; "
                "give 'auto' to run there, or call ray.shutdown() first"
            )

    def open(self, targets: Sequence[str]) -> Offer:
        self._targets = list(targets)
        self._nodes = [_Node(info) for info in self._ray.nodes() if info["Alive"]]
        deadline = time.monotonic() + _OPEN_SECONDS
        for node, opening in [(node, self._start(node)) for node in self._nodes]:
            node.offer = self._offer(node, opening, deadline)
        offers = [node.offer for node in self._nodes if node.offer is not None]
        if not offers:
            raise UnsupportedError("\n".join(["no node of the cluster can run cases", *self.notes]))
        found = dict.fromkeys(target for offer in offers for target in offer.targets)
        missing: dict[str, DispatcherError] = {
            target: type(error)(f"no node of the cluster has {target}: {error}")
            for offer in offers
            for target, error in offer.missing.items()
            if target not in found
        }
        ordered = [target for target in targets if target in found] or list(found)
        slots = sum(offer.slots for offer in offers if offer.targets)
        notes = dict.fromkeys(note for offer in offers for note in offer.notes)
        left_out = [
            f"on {node.info['NodeManagerHostname']}, {cause}"
            for node in self._nodes
            if not targets  # Then every GPU of the fleet is meant, and any node may have one.
            for cause in (node.offer.left_out if node.offer else ["any that the node has"])
        ]
        return Offer(ordered, missing, min(slots, _MAX_SLOTS), list(notes), left_out)

    def run(self, case: bytes, targets: Sequence[str]) -> list[Findings]:
        """A node gets all the remaining targets that it has, so that it computes the reference once."""
        found: list[Findings] = []
        remaining, losses = list(targets), 0
        while remaining and losses < _ATTEMPTS and (chosen := self._choose(remaining)):
            node, actor, share = chosen
            try:
                found += self._get(actor.run.remote(case, share))
                remaining = [target for target in remaining if target not in share]
            except self._ray.exceptions.RayError:
                losses += 1
                self._replace(node, actor)
            finally:
                with self._changed:
                    node.busy -= 1
                    self._changed.notify_all()
        cause = f"its Ray worker was lost {losses} times" if losses == _ATTEMPTS else "its last node was lost"
        if remaining:
            found.append(
                Findings(outcomes={target: Outcome(target, "crashed", cause) for target in remaining})
            )
        return found

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()

    def close(self) -> None:
        self.abort()
        actors = [node.actor for node in self._nodes if node.actor is not None]
        # Whatever this misses ends with its actor: a worker process watches its parent.
        with suppress(self._ray.exceptions.RayError):
            self._ray.get([actor.close.remote() for actor in actors], timeout=5)
        for actor in actors:
            self._ray.kill(actor)
        if self._connected:
            self._ray.shutdown()

    def _choose(self, targets: list[str]) -> tuple[_Node, Any, list[str]] | None:
        """Waits for room on one of the nodes that have the most of the targets."""
        with self._changed:
            while not self._aborted:
                offers = {node: node.offer for node in self._nodes if node.offer is not None}
                shares = {
                    node: [name for name in targets if name in offer.targets]
                    for node, offer in offers.items()
                }
                most = max(map(len, shares.values()), default=0)
                if not most:
                    break
                free = [
                    node
                    for node, offer in offers.items()
                    if len(shares[node]) == most and node.busy < offer.slots and not node.lock.locked()
                ]
                if free:
                    node = min(free, key=lambda node: node.busy / offers[node].slots)
                    node.busy += 1
                    return node, node.actor, shares[node]
                self._changed.wait()
        return None

    def _replace(self, node: _Node, lost: Any) -> None:
        with node.lock:
            if node.actor is lost and not self._aborted:
                self.notes.append(
                    f"A Ray worker on {node.info['NodeManagerHostname']} was lost; its cases ran again."
                )
                self._ray.kill(lost)
                node.offer = self._offer(node, self._start(node), time.monotonic() + _OPEN_SECONDS)

    def _start(self, node: _Node) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It takes all of its node's GPUs: no other job shares them, and `cuda:1` keeps its meaning.
        emulated = self._targets and all(
            target.partition(":")[0] in ("emu", "isa") for target in self._targets
        )
        node.actor = (
            self._ray.remote(Machine)
            .options(
                num_cpus=0,
                num_gpus=0 if emulated else node.info["Resources"].get("GPU", 0),
                max_concurrency=_MAX_SLOTS,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.info["NodeID"], soft=False),
            )
            .remote(self._settings, cores=max(int(node.info["Resources"].get("CPU", 0)), 1))
        )
        return node.actor.open.remote(self._targets, spread=True)

    def _offer(self, node: _Node, opening: Any, deadline: float) -> Offer | None:
        try:
            offer: Offer = self._get(opening, deadline)
        except self._ray.exceptions.RayError as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
            self.notes.append(f"The node {node.info['NodeManagerHostname']} was left out: {cause}")
            self._ray.kill(node.actor)
            node.actor = None
            return None
        return offer

    def _get(self, reference: Any, deadline: float = float("inf")) -> Any:
        while not self._aborted and time.monotonic() < deadline:
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(reference, timeout=0.25)
        raise self._ray.exceptions.GetTimeoutError("it did not answer in time; another job may hold its GPUs")


def _check_address(address: str) -> None:
    """Ray would retry a dead address for minutes, and would start a cluster of its own for some words."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"the Ray address is {address!r}; expected HOST:PORT, ray://HOST:PORT or auto")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot connect to Ray at {address}: {error}") from None
