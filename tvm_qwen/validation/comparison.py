"""One validation: the references and the guest, and their comparison piece by piece."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tvm_qwen.compiler.codegen.definitions import Definitions
from tvm_qwen.models.matrix import Follow, unrounded
from tvm_qwen.numerics.modes import mode_of
from tvm_qwen.package.importances import read_importances
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry
from tvm_qwen.package.signature import TOKEN_IDS, is_embedding_model, is_language_model
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.runner.forward import RecordingGuest
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.text import counted, shape_text
from tvm_qwen.validation.array_file import ArrayFile
from tvm_qwen.validation.fitted import FittedWeights
from tvm_qwen.validation.following import Recording, with_rows_named
from tvm_qwen.validation.layers import LayerComparison
from tvm_qwen.validation.outputs import OutputCheck, OutputComparison, TextLikelihood
from tvm_qwen.validation.padding import Padding
from tvm_qwen.validation.reference import (
    RUNNING,
    Computation,
    Expected,
    Reference,
    ReferenceFailedError,
)
from tvm_qwen.validation.result import Validation
from tvm_qwen.validation.rounding import ModeRounding
from tvm_qwen.validation.sampler import SamplerCheck, check_sampler
from tvm_qwen.validation.tolerance import Tolerance
from tvm_qwen.validation.trial import Piece, Trial, plan_trial

_SAME_EXPERTS = "logits, with the same experts"


@dataclass(frozen=True)
class Expectation:
    """The two references: the model as it is, and as its mode rounds it."""

    exact: Expected
    rounded: Expected
    # The exact model with the rounded one's choice of experts, where rounding changed that.
    same_experts: Expected | None = None

    @classmethod
    def of(cls, reference: Reference, exact: Expected, compiled: Computation, trial: Trial) -> Self:
        if compiled is reference:
            return cls(exact, exact)
        rounded, routes = compiled.outputs(trial.inputs), compiled.routes
        if all((np.sort(routes[path]) == np.sort(reference.routes[path])).all() for path in routes):
            return cls(exact, rounded)
        return cls(exact, rounded, reference.variant(unrounded, routes).outputs(trial.inputs))


class Comparison:
    """No reference runs while the guest does, so the package's results wait in a file."""

    def __init__(
        self,
        guest: RecordingGuest,
        reference: Reference,
        inputs: Mapping[str, Array],
        tolerance: Tolerance,
        progress: Progress,
        *,
        is_text: bool = False,
    ) -> None:
        self._guest, self._package, self._reference = guest, guest.package, reference
        self._tolerance, self._progress = tolerance, progress
        self._trial, self._padding = plan_trial(guest.package, inputs), Padding.of(inputs)
        self._text = TextLikelihood(inputs[TOKEN_IDS][0]) if is_text else None
        self._outputs = _Tally(self._padding, self._text)
        self._as_compiled, self._same_experts = _Tally(self._padding), _Tally(self._padding)
        self._entries: Counter[str] = Counter()
        self._unchecked: list[str] = []
        self._seconds: dict[str, float] = {"reference": 0.0}
        self._not_run: list[str] = list(self._trial.not_run)
        self._sampler: SamplerCheck | None = None
        self._pieces: list[Piece] = []
        self._cast_spread = 0.0
        # By name: the least that a value's limit is. ONNX Runtime's own errors count only where it
        # is the judge of what was compiled.
        self._errors = {} if tolerance.is_quantized else dict(reference.absolute_errors)

    def result(self, model: str, *, per_layer: bool) -> Validation:
        layers = None
        with ArrayFile() as saved:
            rounds, tight = self._tolerance.is_quantized, self._tolerance.as_compiled()
            definitions = Definitions.of(self._package) if per_layer or rounds else None
            entries = {
                entry.name: with_rows_named(entry, definitions) if rounds and definitions else entry
                for entry in self._package.program.entries
            }
            if per_layer:
                layers = LayerComparison(
                    self._guest, self._trial, saved, self._padding, tight, definitions, self._errors
                )
            try:
                self._run(saved, entries, layers)
            except ReferenceFailedError as error:
                self._progress.advance(RUNNING, 1, 1)
                self._unchecked.append(f"{self._reference.name} cannot run this model: {error}")
        outputs = self._outputs.finish()
        wants_kl = self._tolerance.max_kl is not None and not self._tolerance.is_quantized
        if wants_kl and all(output.mean_kl is None for output in outputs):
            self._unchecked.append("--max-kl needs an output whose name holds 'logits'")
        idle = [e.name for e in self._package.program.entries if e.name not in self._entries]
        return Validation(
            self._package,
            model,
            self._reference.name,
            self._tolerance,
            outputs,
            layers.nodes if layers else None,
            tuple(self._unchecked),
            self._seconds,
            as_compiled=self._as_compiled.finish(),
            same_experts=self._same_experts.finish(),
            kernels=layers.kernels if layers else None,
            entries=dict(self._entries),
            not_run=(*idle, *self._not_run, *(layers.not_run if layers else ())),
            sampler=self._sampler,
            cast_spread=self._cast_spread,
            text=self._text.finish() if self._text else None,
        )

    def _run(
        self, saved: ArrayFile, entries: Mapping[str, Entry], layers: LayerComparison | None
    ) -> None:
        reference, trial, extras = self._reference, self._trial, self._package.extras
        recording = Recording(
            self._guest, trial, saved, self._tolerance.as_compiled(), self._errors
        )
        with self._running_reference():
            self._progress.advance(RUNNING, 0, 1)
            exact = reference.outputs(trial.inputs)
            compiled = _as_compiled(reference, self._package, recording.follow)
            self._allow_for_casts(entries.values() if layers or compiled is not reference else ())
            self._progress.advance(RUNNING, 1, 1)
            if layers:
                layers.collect(compiled, entries.values(), self._progress)

        def observe(entry: Entry, rows: int, index: int) -> None:
            if compiled is not reference:
                recording.observe(entries[entry.name], rows, index)
            if layers:
                layers.observe(entries[entry.name], rows, index)

        with self._guest as guest:
            try:
                guest.watcher = observe if layers or compiled is not reference else None
                self._run_trial(saved)
                if layers:
                    self._correct(layers, entries)
                guest.watcher = None
                if is_language_model(extras) and not is_embedding_model(extras):
                    first_token = int(trial.inputs[TOKEN_IDS][0, 0])
                    self._sampler = check_sampler(guest, first_token, self._progress)
            except GuestError as error:
                # A faulty kernel's numbers may stop a later one. The first is the one to name.
                if not (layers and any(check.departs for check in layers.kernels)):
                    raise
                self._unchecked.append(f"the rest of the run, which stopped: {error}")
                return
        with self._running_reference():
            expectation = Expectation.of(reference, exact, compiled, trial)
            if compiled is not reference:
                self._progress.advance(RUNNING, 1, 1)
        self._not_run += compiled.not_run
        self._compare_outputs(expectation, saved)

    def _allow_for_casts(self, entries: Iterable[Entry]) -> None:
        """In the outputs, and in the named results of `entries`."""
        results = (call.result for entry in entries for call in entry.calls if call.result)
        sizes = dict.fromkeys(self._reference.output_names, 0) | {t.name: t.nbytes for t in results}
        for name, spread in self._reference.rounding_spreads(self._trial.inputs, sizes).items():
            self._errors[name] = self._errors.get(name, 0) + spread
            if name in self._reference.output_names:
                self._cast_spread = max(self._cast_spread, spread)

    @contextlib.contextmanager
    def _running_reference(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds["reference"] += time.monotonic() - start

    def _run_trial(self, saved: ArrayFile) -> None:
        for piece in self._trial.run(self._guest, self._progress):
            saved.put(("piece", len(self._pieces)), piece.values)
            self._pieces.append(piece._replace(values=np.empty(0)))
        self._entries.update(run.entry.name for run in self._guest.runs)
        self._seconds["guest"] = self._guest.seconds

    def _compare_outputs(self, expectation: Expectation, saved: ArrayFile) -> None:
        missing = dict.fromkeys(self._reference.output_names)
        for number, described in enumerate(self._pieces):
            piece = described._replace(values=saved.get(("piece", number)))
            if piece.output not in self._reference.output_names:
                self._unchecked.append(f"the reference has no output {piece.output!r}")
                continue
            missing.pop(piece.output, None)
            is_given = piece.part == piece.output
            if is_given:
                self._add_given(piece, expectation)
            if is_given and expectation.rounded is expectation.exact:
                self._as_compiled.share(piece, self._outputs)
            else:
                tight = self._tolerance.as_compiled().at_least(self._errors.get(piece.output, 0))
                self._as_compiled.add(piece, expectation.rounded, tight)
        for name in missing:
            self._outputs.fail(
                OutputCheck(name, "", (), "the package has no such output", math.inf)
            )

    def _add_given(self, piece: Piece, expectation: Expectation) -> None:
        errors = {**self._reference.absolute_errors, **self._errors}
        tolerance = self._tolerance.at_least(errors.get(piece.output, 0))
        if expectation.same_experts and tolerance.is_default_kl:
            # Between two experts that nearly tie, any rounding may choose the other. That is
            # reported, but the default limit is on the rest.
            limit = replace(tolerance, atol=None, rtol=0.0)
            self._same_experts.add(
                piece._replace(part=_SAME_EXPERTS), expectation.same_experts, limit
            )
            tolerance = replace(tolerance, max_kl=None)
        self._outputs.add(piece, expectation.exact, tolerance)

    def _correct(self, layers: LayerComparison, entries: Mapping[str, Entry]) -> None:
        self._guest.watcher = lambda entry, *call: layers.correct(entries[entry.name], *call)
        for _ in self._trial.run(self._guest, self._progress):
            pass
        if layers.unmatched:
            self._unchecked.append(
                f"the reference lacks {counted(len(layers.unmatched), 'intermediate value')} of "
                f"the package, such as {next(iter(layers.unmatched))!r}"
            )


class _Tally:
    """The parts of a trial against one reference."""

    def __init__(self, padding: Padding, text: TextLikelihood | None = None) -> None:
        self._padding, self._text = padding, text
        self._parts: dict[str, OutputComparison | OutputCheck] = {}

    def add(self, piece: Piece, expected: Expected, tolerance: Tolerance) -> None:
        described = piece.part, str(piece.values.dtype), piece.shape
        wanted = expected(piece.output, piece.rows)
        if wanted.shape != piece.values.shape:
            failure = f"the reference gives the shape {shape_text(wanted.shape)}"
            self.fail(OutputCheck(*described, failure, math.inf))
        elif piece.part not in self._parts:
            padded = self._padding.rows(piece.shape)
            self._parts[piece.part] = OutputComparison(*described, padded, tolerance)
        if isinstance(comparison := self._parts[piece.part], OutputComparison):
            comparison.add(piece.values, wanted)
            if self._text:
                self._text.add(piece.values, wanted)

    def share(self, piece: Piece, other: "_Tally") -> None:
        self._parts[piece.part] = other._parts[piece.part]

    def fail(self, check: OutputCheck) -> None:
        self._parts[check.name] = check

    def finish(self) -> tuple[OutputCheck, ...]:
        parts = self._parts.values()
        return tuple(part if isinstance(part, OutputCheck) else part.finish() for part in parts)


def _as_compiled(reference: Reference, package: Package, follow: Follow) -> Computation:
    """`fixed` rounds more finely than float32 does, so there it is the reference itself."""
    rounding, cache_bits = _rounding(reference, package), package.options.get("cache_bits", 32)
    if rounding is None and cache_bits == 32:
        return reference
    return reference.variant(rounding or unrounded, {}, cache_bits, follow)


def _rounding(reference: Reference, package: Package) -> ModeRounding | None:
    option = package.options.get
    mode = mode_of(option("numerics", "fixed"), option("activation_bits"), option("group_size"))
    if not mode.format.is_quantized:
        return None
    version = package.extras.get("numerics_version", 1)
    calibrated = FittedWeights(package), read_importances(package)
    return ModeRounding(mode, version, reference.uses, reference.quantized, *calibrated)
