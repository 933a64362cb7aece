"""Who runs the races: this process, or the workers of a Dask cluster."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from tvm_qwen.measure.workload import Group
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import Progress
from tvm_qwen.tuning.trials import Outcome, Plans, Track, race

_CONNECT_SECONDS = 10
_POLL_SECONDS = 1
_NO_WORKER_SECONDS = 120


class Steward(Protocol):
    @property
    def width(self) -> int:
        """How many races can run at once."""

    def run(self, group: Group, heats: Sequence[Sequence[Plans]], rounds: int) -> Iterator[Outcome]:
        """Runs one race for each heat, and yields the outcomes as they come."""


@contextlib.contextmanager
def steward(track: Track, scheduler: str | None, progress: Progress) -> Iterator[Steward]:
    if scheduler is None:
        yield _Here(track)
        return
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"--scheduler {scheduler}: no Dask scheduler there ({error})") from None
    with client:
        yield _Cluster(track, client, progress)


class _Here:
    # Two races on one machine would disturb each other's times.
    width = 1

    def __init__(self, track: Track) -> None:
        self._track = track

    def run(self, group: Group, heats: Sequence[Sequence[Plans]], rounds: int) -> Iterator[Outcome]:
        for heat in heats:
            yield from race(self._track, group, heat, rounds)


class _Cluster:
    """A race needs nothing but its arguments, so Dask can give a lost worker's to another."""

    def __init__(self, track: Track, client: Any, progress: Progress) -> None:
        self._track, self._client, self._progress = track, client, progress

    @property
    def width(self) -> int:
        with self._failures():
            return int(sum(self._client.nthreads().values()))

    def run(self, group: Group, heats: Sequence[Sequence[Plans]], rounds: int) -> Iterator[Outcome]:
        import distributed

        with self._failures():
            pending = {
                self._client.submit(race, self._track, group, heat, rounds, pure=False)
                for heat in heats
            }
        deserted = 0
        while pending:
            with self._failures():
                with contextlib.suppress(TimeoutError):
                    distributed.wait(list(pending), _POLL_SECONDS, "FIRST_COMPLETED")
                done = {future for future in pending if future.done()}
                outcomes = [outcome for future in done for outcome in future.result()]
            yield from outcomes
            pending -= done
            deserted = 0 if done or self.width else deserted + _POLL_SECONDS
            if deserted == _POLL_SECONDS:
                self._progress.note("Waiting for a worker to join the Dask cluster.")
            if deserted > _NO_WORKER_SECONDS:
                raise TvmQwenError("the Dask cluster has no workers; add one, and run this again")

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TvmQwenError:
            raise
        except Exception as error:
            raise TvmQwenError(
                f"the Dask cluster failed ({type(error).__name__}: {error}); its workers need "
                "this version of tvm-qwen, and the same command resumes"
            ) from error
