"""Finds the fastest choices for a user's calls, and hands over each winner as soon as it is sure.

From the best candidate so far it tries the rows of the tables, and each field's other values, nearest first.
They go in batches: compiled side by side, checked and timed one by one, and the best raced in turns. So an
interrupt, or the end of the time, loses one batch at the most.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dispatcher.bench.candidates import Candidate, Planned, Subject, TuneJob
from dispatcher.bench.compiling import precompile
from dispatcher.bench.runner import MAX_PROCESSES, Progress, expect_torch
from dispatcher.core.config.tuning_file import VARIABLE, Scope, Winner
from dispatcher.core.contract.steering import Choice
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import DispatcherError, InputError, LaunchError
from dispatcher.plugin import Offer, Source
from dispatcher.support.workers import Worker, Workers, WorkerTimeoutError, borrowed, usable_cores
from dispatcher.tuning.search import MARGIN
from dispatcher.validation.case import Case
from dispatcher.validation.pickling import pack, register_packed

HANG_SECONDS = 8.0
"""Beyond five times what the first candidate took."""
_PROMISING, _OUT_OF_REACH = 1.05, 1.5
"""Over the best time: what earns a race, and what a variant's usual choice must stay under to be tuned."""
_FIRST_SECONDS = 120.0
_STEP = MARGIN / 2
_RACERS, _MIN_BATCH = 3, 8


@dataclass
class Trial:
    candidate: Candidate
    microseconds: float | None = None
    problem: str | None = None
    compiled: bool = True


@dataclass
class Tuning:
    """What was found for one case."""

    name: str
    scope: Scope | None = None
    trials: list[Trial] = field(default_factory=list)
    """The usual choice first."""
    winner: Winner | None = None
    usual_microseconds: float | None = None
    complete: bool = False
    """No candidate is left."""
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return self.problem is None and bool(self.winner or self.usual_microseconds)


@dataclass(frozen=True)
class TuneRequest:
    cases: Sequence[Case]
    target: str | None
    budget: float
    seconds: float = 0.03
    packs: bool = True
    known: Sequence[Winner] = ()
    """Earlier winners, which are raced first."""
    job_type: type[TuneJob] = TuneJob

    def __post_init__(self) -> None:
        for name, value, limit in (("budget", self.budget, 10**6), ("seconds", self.seconds, 3600)):
            if not 0 < value < limit:
                raise InputError(f"{name} is {value}; expected a number between 0 and {limit}")


def tune(request: TuneRequest, progress: Progress, on_verdict: Callable[[Tuning], None]) -> Iterator[Tuning]:
    """Gives each case when it has ended. `on_verdict` gets it earlier, after each race."""
    expect_torch()
    end, plugins = time.monotonic() + request.budget, list(registry().registered)
    environment, cores = {VARIABLE: "off", "OMP_NUM_THREADS": "1"}, min(usable_cores(), MAX_PROCESSES)
    set_up = partial(register_packed, pack(plugins, plugins))
    with closing(Workers(environment, set_up, "hung: no answer in {:.0f} s")) as workers:
        crew = _Crew(workers, cores)
        for done, case in enumerate(request.cases):
            job = request.job_type(
                pack(case, plugins), request.target or case.config.target, request.seconds, request.packs
            )
            own_end = time.monotonic() + (end - time.monotonic()) / (len(request.cases) - done)
            yield _Climb(Tuning(case.name), job, crew, (own_end, end), progress).run(
                request.known, on_verdict
            )


class _Crew:
    """One worker with the GPU, and those that compile."""

    def __init__(self, workers: Workers, cores: int) -> None:
        self._workers, self.cores = workers, cores
        self.gpu: Worker = workers.add()
        self._pool = workers.pool(cores)

    def compile(
        self, subject: Subject, sources: Sequence[Sequence[Source]], ends: Sequence[float]
    ) -> list[str | None]:
        """Each candidate's error, or "" for none. None for one that is not ready by its end."""

        def work(own: Sequence[Source], end: float) -> str | None:
            with borrowed(self._pool) as worker:
                try:
                    for source in own:
                        if (left := end - time.monotonic()) <= 0:
                            return None
                        worker.call(left, precompile, subject.target, subject.arch, source, False)
                except WorkerTimeoutError:
                    return None
                except DispatcherError as error:
                    return str(error)
            return ""

        with ThreadPoolExecutor(self.cores) as threads:
            try:
                return list(threads.map(work, sources, ends))
            except KeyboardInterrupt:
                self._workers.abort()
                raise


class _OutOfTimeError(Exception):
    pass


class _Climb:
    def __init__(
        self, tuning: Tuning, job: TuneJob, crew: _Crew, ends: tuple[float, float], progress: Progress
    ) -> None:
        """Of `ends`, the first is this case's share of the time, and the second that of the whole budget."""
        self._tuning, self._job, self._crew, self._progress = tuning, job, crew, progress
        self._own_end, self._end = ends
        self._patience, self._opening, self._spare = _FIRST_SECONDS, 0.0, 0.0
        self._seen: set[str] = set()
        self._offers: dict[str, list[Offer]] = {}
        self._usual: dict[str, dict[str, Choice]] = {}
        self._best: Trial | None = None

    def run(self, known: Sequence[Winner], on_verdict: Callable[[Tuning], None]) -> Tuning:
        tuning, start = self._tuning, time.monotonic()
        try:
            self._tell("making the inputs and the reference")
            self._subject: Subject = self._call(None, "subject")
            tuning.scope = self._subject.scope
            # The last batch's checks and its race need time of their own.
            self._opening = time.monotonic() - start
            self._spare = min(4 + 2 * self._opening, max(self._own_end - start, 0) / 3)
            self._own_end -= self._spare
            batch = self._first_batch(known)
            while batch and (time.monotonic() < self._own_end or not tuning.trials):
                trials = self._try(batch)
                self._race([each for each in trials if each and each.microseconds])
                # With no winner, an earlier one is dropped: so it must have had its chance.
                if tuning.winner or (all(trials) and tuning.passed):
                    on_verdict(tuning)
                if not all(trials):
                    break
                batch = self._next_batch()
            tuning.complete = not batch
        except _OutOfTimeError:
            pass
        except LaunchError as error:
            self._crew.gpu.stop()
            tuning.problem = str(error)
        if not tuning.passed and tuning.problem is None:
            tuning.problem = "no candidate passed" if tuning.complete else "the budget ended first"
        return tuning

    def _first_batch(self, known: Sequence[Winner]) -> list[Candidate]:
        """Each variant as shipped, any earlier winner, and neighbours for the cores that are left."""
        batch = []
        usual = [Candidate(name) for name in self._subject.variants]
        for candidate, planned in zip(usual, self._call(None, "plan", usual), strict=True):
            if planned:
                batch.append(candidate)
                self._seen.add(planned.launches)
                self._offers[candidate.variant] = planned.offers
                self._usual[candidate.variant] = self._choices_behind(candidate.variant, planned)
        earlier = [Candidate(each.variant, each.picks) for each in known if each.scope == self._subject.scope]
        batch += self._unseen([each for each in earlier if self._is_offered(each)], 1)
        return batch + self._unseen(self._neighbours(usual[0]), self._crew.cores - len(batch))

    def _choices_behind(self, variant: str, planned: Planned) -> dict[str, Choice]:
        """Which of each offer's usual choices the variant takes."""
        pairs = [(offer.name, choice) for offer in planned.offers for choice in offer.usual]
        plans = self._call(None, "plan", [Candidate(variant, dict([pair])) for pair in pairs])
        same = [
            pair
            for pair, plan in zip(pairs, plans, strict=True)
            if plan and plan.launches == planned.launches
        ]
        return dict(reversed(pairs)) | dict(reversed(same))

    def _is_offered(self, candidate: Candidate) -> bool:
        offers = {offer.name: offer for offer in self._offers.get(candidate.variant, ())}
        return candidate.variant in self._offers and all(
            name in offers and offers[name].admitted(choice) for name, choice in candidate.picks.items()
        )

    def _next_batch(self) -> list[Candidate]:
        """From around the best of each variant that is in reach, the fastest variant first."""
        timed = sorted((it for it in self._tuning.trials if it.microseconds), key=_time)
        centres: dict[str, Candidate] = {}
        for trial in [self._best, *timed] if self._best else ():
            if _time(trial) < _OUT_OF_REACH * _time(self._best):
                centres.setdefault(trial.candidate.variant, trial.candidate)
        around = centres.values() or map(Candidate, self._offers)
        neighbours = [neighbour for centre in around for neighbour in self._neighbours(centre)]
        return self._unseen(neighbours, max(self._crew.cores, _MIN_BATCH))

    def _neighbours(self, centre: Candidate) -> list[Candidate]:
        ranked: list[tuple[int, Candidate]] = []
        for offer in self._offers.get(centre.variant, ()):
            now = centre.picks.get(offer.name) or self._usual[centre.variant][offer.name]
            steps = [{**now, name: value} for name in now for value in offer.values(name)]
            for choice in (*offer.usual, *offer.near, *steps, *offer.far):
                distance = sum(choice[name] != now[name] for name in now)
                is_meant = choice in offer.usual or choice in offer.near
                candidate = Candidate(centre.variant, {**centre.picks, offer.name: choice})
                ranked.append((distance + (0 if is_meant else len(now)), candidate))
        return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]

    def _unseen(self, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
        """The first `count` that can run, and that differ in their launches from all before."""
        found: list[Candidate] = []
        for start in range(0, len(candidates), 64):
            some = candidates[start : start + 64]
            for candidate, planned in zip(some, self._call(None, "plan", some), strict=True):
                if len(found) >= count:
                    return found
                if planned and planned.launches not in self._seen:
                    self._seen.add(planned.launches)
                    found.append(candidate)
        return found

    def _try(self, batch: Sequence[Candidate]) -> list[Trial | None]:
        """None for those that the time did not allow. The very first is always tried, and first."""
        sources = self._call(None, "sources", batch)
        ends = [self._own_end if index or self._tuning.trials else self._end for index in range(len(batch))]
        self._tell("compiling")
        errors = self._crew.compile(self._subject, sources, ends)
        return [
            None
            if error is None or time.monotonic() > end + self._spare / 2
            else self._glance(candidate, error)
            for candidate, error, end in zip(batch, errors, ends, strict=True)
        ]

    def _glance(self, candidate: Candidate, error: str) -> Trial:
        trial, start = Trial(candidate, problem=error or None, compiled=not error), time.monotonic()
        if not error:
            trial.microseconds = self._guarded(trial, self._patience, "glance")
            if trial.microseconds and not any(each.microseconds for each in self._tuning.trials):
                self._patience = HANG_SECONDS + 5 * (time.monotonic() - start)
        self._tuning.trials.append(trial)
        self._tell("checking and timing")
        return trial

    def _race(self, trials: Sequence[Trial]) -> None:
        """Brings the best and the winner up to date."""
        tuning, timed = self._tuning, sorted(trials, key=_time)
        racers = [it for it in timed[:_RACERS] if _time(it) <= _PROMISING * _time(self._best or timed[0])]
        if racers:
            usual = tuning.trials[0]
            racing = list(
                {id(it): it for it in (usual, self._best, *racers) if it and it.microseconds}.values()
            )
            self._tell("racing the fastest")
            times = self._call(
                len(racing) * (self._patience + 20 * self._job.seconds),
                "race",
                [each.candidate for each in racing],
            )
            raced = dict(zip(map(id, racing), times, strict=True))
            tuning.usual_microseconds = raced.get(id(usual))
            self._crown(sorted(racing, key=lambda each: raced[id(each)]), raced)

    def _crown(self, ranked: Sequence[Trial], raced: dict[int, float]) -> None:
        tuning, subject, usual = self._tuning, self._subject, self._tuning.trials[0]
        holder = self._best or (usual if usual.microseconds else None)
        for trial in (each for each in ranked if each.microseconds):
            if holder and raced[id(trial)] * (1 + _STEP) >= raced[id(holder)]:
                trial = holder
            microseconds, usual_microseconds = raced[id(trial)], tuning.usual_microseconds
            if usual_microseconds and microseconds * (1 + MARGIN) >= usual_microseconds:
                self._best, tuning.winner = trial, None
                return
            picks = {name: dict(choice) for name, choice in trial.candidate.picks.items()}
            variant, earlier = trial.candidate.variant, tuning.winner
            if earlier and (earlier.variant, earlier.picks) == (variant, picks):
                sources = earlier.sources
            elif (sources := self._guarded(trial, self._patience + 5 * self._opening, "confirm")) is None:
                holder = None if trial is holder else holder
                continue
            times = microseconds, usual_microseconds
            tuning.winner = Winner(
                subject.scope, variant, picks, subject.variants[0], *times, subject.compiler, sources
            )
            self._best = trial
            return

    def _guarded(self, trial: Trial, patience: float, method: str) -> Any:
        """A failure is the candidate's."""
        try:
            return self._call(patience, method, trial.candidate)
        except DispatcherError as error:
            kind, _, message = str(error).partition(": ")
            is_harmless = kind in ("MismatchError", "InconclusiveError", "CompileError")
            trial.microseconds, trial.problem = None, message if is_harmless else str(error)
            if isinstance(error, LaunchError) and not is_harmless:
                self._crew.gpu.stop()  # A fault sticks to a GPU's context.
            return None

    def _call(self, patience: float | None, method: str, *arguments: Any) -> Any:
        if patience:  # A new worker first makes its inputs, which is no hang.
            self._call(None, "subject")
        left = self._end - time.monotonic()
        if left <= 0:
            raise _OutOfTimeError
        try:
            return self._crew.gpu.call(min(patience or left, left), self._job, method, *arguments)
        except WorkerTimeoutError:
            if patience is None or patience >= left:
                raise _OutOfTimeError from None
            raise

    def _tell(self, what: str) -> None:
        best = f", best {_time(self._best):,.1f} us" if self._best else ""
        self._progress(f"{self._tuning.name}: {what}{best}", len(self._tuning.trials), len(self._seen))


def _time(trial: Trial | None) -> float:
    return (trial and trial.microseconds) or float("inf")
