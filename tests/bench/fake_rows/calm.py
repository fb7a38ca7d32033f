from dispatcher.bench.row import Peer
from tests.bench.fakes import peer, row


def _missing(q):
    import a_library_that_is_not_installed  # noqa: F401


def rows():
    yield row("plain", "one", peer("slow", 8), peer("quick", 2), Peer("absent", _missing))
    yield row("plain", "two [bold]", peer("slow", 8), peer("aside", 0.1, rival=False))
    yield row("other", "three", peer("slow", 0.5))
