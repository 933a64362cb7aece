"""Runs a model on some texts twice over, as it is and with its matrices rounded so far.

Each matrix is rounded when the second run reaches it, so as to give the products of the first.
The runs take turns, a branch of a block at a time, and go through each layer's `reference`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from tvm_qwen.compiler.graph.balance import BALANCES
from tvm_qwen.compiler.graph.ops.fixed import BITS, RowShift, map_chunks, shifted
from tvm_qwen.models.decoder import EMBEDDING, Layer, NumpyModel, WeightSource
from tvm_qwen.models.layers import Block
from tvm_qwen.models.matrix import Matrix
from tvm_qwen.numerics.error_feedback import Moments, round_to_fit
from tvm_qwen.numerics.formats import Format
from tvm_qwen.numerics.numbers import Levels, padded
from tvm_qwen.package.fitted import digest
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

_STAGE = "Calibrating"
_ROWS_AT_ONCE = 512
# A weight's key, and the index of a matrix in its stack.
_Name = tuple[str, tuple[int, ...]]


class Fitted(NamedTuple):
    """A weight [..., N, K] in four bits, with the shifts and the balance that it has anyway."""

    # Two levels to a byte, since a whole model's are held at once.
    pairs: Array
    scales: Array
    digest: str

    @property
    def levels(self) -> Array:
        """In whole groups."""
        both = np.stack([self.pairs << 4 >> 4, self.pairs >> 4], axis=-1)
        return both.reshape(*self.pairs.shape[:-1], -1)


def fit(
    checkpoint: WeightSource,
    keys: Collection[str],
    format: Format,
    texts: Sequence[Sequence[int]],
    progress: Progress,
) -> dict[str, Fitted]:
    """Rounds the weights of `keys` to `format`."""
    import scipy.linalg  # noqa: F401  # its own BLAS is limited only once it is loaded

    model, lengths = NumpyModel(checkpoint), [len(text) for text in texts]
    model.place(np.concatenate([*map(np.arange, lengths)]), np.arange(len(texts)).repeat(lengths))
    exact = rounded = checkpoint.load(EMBEDDING)[np.concatenate(texts)]
    found: dict[str, Fitted] = {}
    for layers, is_added in _branches(checkpoint.config.layers):
        progress.advance(_STAGE, len(found), len(keys), layers[-1].path)
        branch = _Branch(keys, format)
        # BLAS orders its sums by its number of threads, and one bit can change a rounding.
        with np.errstate(all="ignore"), threadpool_limits(1):
            exact, rounded = branch.run(model, layers, exact, rounded, is_added=is_added)
        found |= {key: weight.fitted() for key, weight in branch.weights.items()}
    # A layer may have a matrix that it never multiplies by.
    found |= {
        key: _Weight(checkpoint.load(key), format).fitted() for key in keys if key not in found
    }
    progress.advance(_STAGE, len(keys), len(keys))
    return found


def _branches(layers: Sequence[Layer]) -> Iterator[tuple[Sequence[Layer], bool]]:
    """Each with whether its result is added to its input."""
    for layer in layers:
        if type(layer) is Block:
            yield from ((layer.attention, True), (layer.mlp, True))
        else:
            yield [layer], False


@dataclass(frozen=True, kw_only=True)
class _Watched(Matrix):
    """Leaves its products to `multiply`, which takes its index, the stack and the rows [n, K]."""

    multiply: Callable[[tuple[int, ...], Array, Array], Array]
    index: tuple[int, ...] = ()

    def pick(self, index: int) -> Self:
        return replace(self, index=(*self.index, int(index)))

    def project(self, rows: Array, dtype: type = np.float32) -> Array:
        flat = rows.reshape(-1, rows.shape[-1])
        products = self.multiply(self.index, self.vectors, flat.astype(np.float32, copy=False))
        return products.reshape(*rows.shape[:-1], -1)


class _Weight:
    """A matrix or a stack of them, which are rounded one by one."""

    def __init__(self, vectors: Array, format: Format) -> None:
        assert format.weights.scaling
        self._vectors, self._numbers = vectors, format.weights
        balance = BALANCES[format.balance](vectors.mT)
        self._balance = np.zeros_like(vectors[..., :1, :], np.int32) if balance is None else balance
        shifts = RowShift("largest").fold(vectors, *([] if balance is None else [-balance]))
        self._shifts = shifts - (BITS - format.weights.scaling.bits)
        *leading, depth = vectors.shape
        groups = -(-depth // self._numbers.group)
        self._levels = np.zeros((*leading, groups * self._numbers.group), np.int8)
        self._scales = np.zeros((*leading, groups), np.int16)
        self.left = set(np.ndindex(vectors.shape[:-2]))

    def fit(self, index: tuple[int, ...], moments: Moments) -> None:
        """`moments` are in the model's own units."""
        balance, shifts = self._balance[index], self._shifts[index]
        squares = shifted(shifted(moments.squares, balance), balance.T)
        scaled = Moments(moments.rows, squares, shifted(moments.products, balance.T + shifts.T))
        self._keep(index, round_to_fit(self._scaled(index), scaled, self._numbers))

    def rounded(self, index: tuple[int, ...]) -> Array:
        scales = self._scales[index].astype(np.float32).repeat(self._numbers.group, axis=-1)
        values = (self._levels[index] * scales)[..., : self._vectors.shape[-1]]
        return shifted(values, self._balance[index] - self._shifts[index])

    def fitted(self) -> Fitted:
        """An expert that no token chose has nothing to fit, and gets the plain search."""
        for index in sorted(self.left):
            scaled = padded(self._scaled(index), -1, self._numbers.group)
            self._keep(index, self._numbers.quantize(scaled))
        pairs = self._levels[..., ::2] & 15 | self._levels[..., 1::2] << 4
        return Fitted(pairs, self._scales, digest(self._vectors, self.rounded(())))

    def _scaled(self, index: tuple[int, ...]) -> Array:
        return shifted(self._vectors[index], self._shifts[index] - self._balance[index])

    def _keep(self, index: tuple[int, ...], found: Levels) -> None:
        self._levels[index] = padded(found.levels, -1, self._numbers.group)
        self._scales[index] = found.scales
        self.left.remove(index)


@dataclass
class _Branch:
    keys: Collection[str]
    format: Format
    weights: dict[str, _Weight] = field(default_factory=dict)
    # The products that each matrix should give, in the order of their use.
    _wanted: dict[_Name, Array] = field(default_factory=dict)
    # Of a matrix whose products are added to the residual stream: the size of each sum.
    _sizes: dict[_Name, Array] = field(default_factory=dict)

    def run(
        self,
        model: NumpyModel,
        layers: Sequence[Layer],
        exact: Array,
        rounded: Array,
        *,
        is_added: bool,
    ) -> tuple[Array, Array]:
        """Takes both runs on. The second goes to the experts that the first chose."""

        def result(x: Array, multiply: Callable[..., Array]) -> Array:
            def watched(vectors: Array, key: str) -> Matrix:
                if key not in self.keys:
                    return Matrix(vectors)
                return _Watched(vectors, multiply=partial(multiply, key))

            model.rounding = watched
            return model.run(x, *layers).astype(np.float32, copy=False)

        output = result(exact, self._record)
        if not is_added:
            return output, result(rounded, self._round)
        after = exact + output
        last = next(reversed(self._wanted), None)
        if last and (gain := _gain(self._wanted[last], output)):
            # It can also undo what the stream has gathered of earlier errors.
            self._wanted[last] = self._wanted[last] + (exact - rounded) / gain
            self._sizes[last] = _norms(after)
        return after, rounded + result(rounded, self._round)

    def _record(self, key: str, index: tuple[int, ...], vectors: Array, rows: Array) -> Array:
        products = _product(rows, vectors[index].T)
        self._wanted.setdefault((key, index), products)
        return products

    def _round(self, key: str, index: tuple[int, ...], vectors: Array, rows: Array) -> Array:
        if key not in self.weights:
            self.weights[key] = _Weight(vectors, self.format)
        weight, name = self.weights[key], (key, index)
        if index in weight.left:
            sizes = self._sizes[name] if name in self._sizes else _norms(rows)
            moments = _moments(rows, self._wanted.pop(name), sizes)
            if not (np.isfinite(sizes).all() and np.isfinite(moments.products).all()):
                raise InputError(f"{key} meets values beyond float32 on the calibration text")
            weight.fit(index, moments)
        return _product(rows, weight.rounded(index).T)


def _product(a: Array, b: Array) -> Array:
    """On several cores, in pieces that do not depend on how many there are."""
    result = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    map_chunks(lambda rows: np.matmul(a[rows], b, out=result[rows]), a, _ROWS_AT_ONCE)
    return result


def _gain(products: Array, output: Array) -> float:
    """The factor that makes `output` of `products`, but for a bias, or 0 if none does."""
    if products.shape != output.shape:
        return 0
    before, after = (np.diff(each[:64].astype(np.float64), axis=0) for each in (products, output))
    gain = np.vdot(before, after) / np.vdot(before, before)
    is_exact = np.linalg.norm(after - gain * before) < 1e-3 * np.linalg.norm(after)
    return float(gain) if is_exact else 0


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("nk,nk->n", rows, rows)))


def _moments(rows: Array, wanted: Array, sizes: Array) -> Moments:
    """A row counts less as its size passes the median, or a text's first would drown the rest."""
    shares = 1 / np.maximum(sizes, np.median(sizes) or 1)[:, None]
    weighted = rows * shares
    squares = weighted.T @ weighted
    weighted *= shares
    return Moments(len(rows), squares, _product(weighted.T, wanted))
