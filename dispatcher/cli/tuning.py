"""`dispatcher tune` for a user's own calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dispatcher.cli.arguments import parse_sizes, read_config
from dispatcher.cli.common import conclude, print_json, say, show, table
from dispatcher.cli.progress import progress_bar
from dispatcher.core.config.loading import is_script
from dispatcher.core.config.tuning_file import (
    VARIABLE,
    prepare_for_winners,
    read_winners,
    store_winner,
    tuning_path,
)
from dispatcher.core.contract.steering import describe_picks
from dispatcher.errors import InputError
from dispatcher.tuning.climb import TuneRequest, Tuning, tune
from dispatcher.validation.case import Case
from dispatcher.validation.suite import Suite

_SHOWN = 5


def cases_of(subject: str, pairs: Sequence[str] | None) -> list[Case]:
    if pairs:
        config = read_config(subject)
        sizes = parse_sizes(config, pairs)
        name = ", ".join(f"{size}={value}" for size, value in sizes.items())
        return [Case(0, f"{subject} ({name})", config, sizes, None, 0)]
    cases = [] if is_script(subject) else list(Suite(subject))
    if not cases or not all(case.sizes or case.inputs for case in cases):
        raise InputError(
            f"a winner is for the sizes that it was timed on, and {subject} leaves them open; "
            "give those of your calls, with --size NAME=VALUE or in each case of a suite"
        )
    return cases


def with_progress(request: TuneRequest, on_verdict: Callable[[Tuning], None]) -> Iterator[Tuning]:
    """A terminal gets a bar, and a log a line for each race."""
    bar = progress_bar()
    task = bar.add_task("")

    def progress(what: str, done: int, total: int) -> None:
        bar.update(task, description=what, completed=done, total=total or None)
        if bar.disable and "racing" in what:
            say(f"{what}; {done} candidates so far", stderr=True)

    with bar:
        for tuning in tune(request, progress, on_verdict):
            if not bar.disable:
                bar.stop()
            yield tuning
            bar.start()


def tune_and_store(
    cases: Sequence[Case], target: str | None, budget: float, seconds: float, packs: bool, as_json: bool
) -> None:
    request, path = TuneRequest(cases, target, budget, seconds, packs), tuning_path()
    if path is None:
        raise InputError(f"{VARIABLE} is off, so nothing could be stored; unset it, or name a file")
    prepare_for_winners(path)
    stored: dict[str, bool] = {}
    unwritten: dict[str, None] = {}

    def store(tuning: Tuning) -> None:
        assert tuning.scope
        try:
            store_winner(path, tuning.scope, tuning.winner)
            stored[tuning.name] = tuning.winner is not None
        except InputError as error:
            unwritten[str(error)] = None

    tunings = []
    try:
        for tuning in with_progress(replace(request, known=read_winners(path)), store):
            tunings.append(tuning)
            if not as_json:
                _show(tuning)
    finally:
        if any(stored.values()):
            say(f"The winners so far are in {path}. Processes that start from now on use them.", stderr=True)
    passed = all(tuning.passed for tuning in tunings)
    if as_json:
        print_json({"passed": passed, "file": path, "cases": list(map(to_json, tunings))})
    conclude(not passed, list(unwritten))


def to_json(tuning: Tuning) -> dict[str, Any]:
    return {"passed": tuning.passed, **vars(tuning)}


def _show(tuning: Tuning) -> None:
    timed = sorted(
        (trial for trial in tuning.trials if trial.microseconds), key=lambda it: it.microseconds or 0
    )
    if timed:
        cells = [[trial.candidate, f"{trial.microseconds:,.1f}"] for trial in timed[:_SHOWN]]
        show(table([f"{tuning.name}: the fastest of {len(timed)}", "at a glance, us"], cells))
    # Many rows of a table are for other calls, and do not compile. A user's own values are all meant.
    is_users = tuning.scope is not None and tuning.scope.config["op"] == "kernel"
    for trial in tuning.trials:
        if trial.problem and (trial.compiled or is_users or not trial.candidate.picks):
            say(f"{trial.candidate}: {' '.join(trial.problem.split())[:300]}", "yellow")
    winner, usual = tuning.winner, tuning.usual_microseconds
    if winner:
        against = f"against {usual:,.1f} us as shipped" if usual else "where the usual choice fails"
        say(f"Winner: {winner.variant}, {describe_picks(winner.picks) or 'as shipped'}", "green")
        say(f"In the race it took {winner.microseconds:,.1f} us, {against}.")
    elif usual:
        verdict = (
            "Nothing is clearly faster"
            if len(tuning.trials) > 1 or not tuning.complete
            else "It has no other choice"
        )
        say(f"{verdict}: the shipped one stays, at {usual:,.1f} us.", "green")
    if tuning.problem:
        say(f"{tuning.name}: {tuning.problem}", "red")
    elif not tuning.complete:
        say(
            "The budget ended before the candidates did. Another run is quicker over those compiled now.",
            "yellow",
        )
    say()
