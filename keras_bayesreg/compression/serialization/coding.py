"""Lossless entropy coding of arrays. docs/format.md specifies the layout."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import constriction
import numpy as np

MAX_CODEBOOK_SIZE = 4096
_TABLE_TOTAL = 2**24  # The sum of the frequencies in every table.
_RAW_HEADER = 0  # The header of an array that is stored without coding.


class CorruptDataError(ValueError):
    """The bytes are not the output of an `Encoder`."""


class SymbolHistogram(NamedTuple):
    """The statistics of an array that its header stores, and that determine its coded size.

    Attributes:
        codebook: The distinct bit patterns other than zero, in ascending order.
        counts: How often each occurs.
        shape: The shape of the array.
        block_shape: Its shape without all-zero slices. A vector drops none.
    """

    codebook: np.ndarray
    counts: np.ndarray
    shape: tuple[int, ...]
    block_shape: tuple[int, ...]

    def encode_header(self) -> tuple[list[int], list[np.ndarray]]:
        """Return the header's integers, and the count of each symbol in each coded run."""
        header = [len(self.codebook) + 1]
        if not len(self.codebook):
            return header, []
        common = int(np.bitwise_or.reduce(self.codebook))
        shift = (common & -common).bit_length() - 1
        steps = np.diff(self.codebook, prepend=self.codebook.dtype.type(0))
        header += [shift, *((int(step) >> shift) - 1 for step in steps)]
        # Whole rows, columns and filters of zeros cost one flag each.
        flags = list(zip(self.block_shape, self.shape, strict=True)) if len(self.shape) > 1 else []
        flags.append((int(self.counts.sum()), math.prod(self.block_shape)))
        header += [num_ones % size for num_ones, size in flags] + (self.counts[:-1] - 1).tolist()
        return header, [
            *(np.array([size - num_ones, num_ones]) for num_ones, size in flags),
            self.counts,
        ]

    def count_bits(self) -> float:
        """Return the size of the array in an `Encoder`: coded or raw, whichever is smaller."""
        return min(_count_bits(*self.encode_header()), self.count_raw_bits())

    def count_raw_bits(self) -> float:
        return _count_bits([_RAW_HEADER], []) + 8 * self.codebook.itemsize * math.prod(self.shape)


class Encoder:
    """Collects arrays as small integers, entropy-coded symbols and raw bytes."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._header: list[int] = []
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []  # (symbols, count of each)
        self._raw: list[bytes] = []
        for patterns in map(view_bit_patterns, arrays):
            histogram, symbols = _compute_histogram(patterns) or (None, [])
            if histogram is not None and histogram.count_bits() < histogram.count_raw_bits():
                header, runs = histogram.encode_header()
                self._header += header
                self._runs += [
                    run for run in zip(symbols, runs, strict=True) if _needs_coding(run[1])
                ]
            else:
                self._header.append(_RAW_HEADER)
                self._raw.append(patterns.astype(f"<u{patterns.itemsize}", copy=False).tobytes())

    def count_bits(self) -> float:
        """Return the size of the result without its padding, and without coding it."""
        runs = [counts for _, counts in self._runs]
        return _count_bits(self._header, runs) + 8 * sum(map(len, self._raw))

    def to_bytes(self) -> bytes:
        coder = constriction.stream.stack.AnsCoder()
        for symbols, counts in reversed(self._runs):
            coder.encode_reverse(symbols.astype("int32"), _make_entropy_model(counts))
        words = coder.get_compressed().astype("<u4")
        header = [len(words), sum(map(len, self._raw)), *self._header]
        text = "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in header)
        packed = np.packbits(np.frombuffer(text.encode(), "uint8") - ord("0"))
        return b"".join([packed.tobytes(), words.tobytes(), *self._raw])


class Decoder:
    """Reads the output of an `Encoder`. The caller supplies all shapes, so memory is bounded."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._bit_offset = 0
        words, raw = self._read_integer(), self._read_integer()
        self._header_size = len(data) - 4 * words - raw
        if self._header_size < 0:
            raise CorruptDataError("it claims more data than it holds")
        stream = np.frombuffer(data, "<u4", words, self._header_size).astype("uint32")
        if words and not stream[-1]:
            raise CorruptDataError("its coded stream is malformed")
        self._coder = constriction.stream.stack.AnsCoder(stream)
        self._raw = memoryview(data)[len(data) - raw :]

    def read_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        unsigned = np.dtype(f"u{dtype.itemsize}")
        first_integer = self._read_integer(limit=MAX_CODEBOOK_SIZE + 1)
        if first_integer != _RAW_HEADER:
            return (
                self._read_coded_array(first_integer - 1, shape or (1,), unsigned)
                .reshape(shape)
                .view(dtype)
            )
        size = math.prod(shape) * dtype.itemsize
        raw, self._raw = self._raw[:size], self._raw[size:]
        if len(raw) < size:
            raise CorruptDataError("it holds too few weights")
        return (
            np.frombuffer(raw, f"<{unsigned.str[1:]}").astype(unsigned).reshape(shape).view(dtype)
        )

    def validate_end(self) -> None:
        """Raise unless all of the data has been read."""
        if (
            self._raw
            or not self._coder.is_empty()
            or -(-self._bit_offset // 8) != self._header_size
        ):
            raise CorruptDataError("its sections do not match their lengths")

    def _read_coded_array(
        self, codebook_size: int, shape: tuple[int, ...], unsigned: np.dtype
    ) -> np.ndarray:
        patterns = np.zeros(shape, unsigned)
        if not codebook_size:
            return patterns
        shift = self._read_integer(limit=8 * unsigned.itemsize - 1)
        codebook = list(
            itertools.accumulate((self._read_integer() + 1) << shift for _ in range(codebook_size))
        )
        if codebook[-1] > np.iinfo(unsigned).max:
            raise CorruptDataError("a value does not fit its type")

        axes = [
            np.flatnonzero(self._read_flags(n)) if len(shape) > 1 else np.arange(n) for n in shape
        ]
        block = np.zeros([len(axis) for axis in axes], unsigned)
        nonzero = self._read_flags(block.size).reshape(block.shape)
        total = int(np.count_nonzero(nonzero))
        counts = [self._read_integer(limit=total) + 1 for _ in range(codebook_size - 1)]
        block[nonzero] = np.array(codebook, unsigned)[
            self._read_symbols([*counts, total - sum(counts)])
        ]
        if block.shape == shape:
            return block
        patterns[np.ix_(*axes)] = block
        return patterns

    def _read_flags(self, size: int) -> np.ndarray:
        num_ones = self._read_integer(limit=size - 1)
        return (
            self._read_symbols([size - num_ones, num_ones]).astype(bool)
            if num_ones
            else np.ones(size, bool)
        )

    def _read_symbols(self, counts: list[int]) -> np.ndarray:
        if min(counts) < 1:
            raise CorruptDataError("a symbol count is not positive")
        if len(counts) == 1:
            return np.zeros(counts[0], "int32")
        symbols = self._coder.decode(_make_entropy_model(np.array(counts)), sum(counts))
        if np.bincount(symbols, minlength=len(counts)).tolist() != counts:
            raise CorruptDataError("its symbols do not match their counts")
        return symbols

    def _read_integer(self, limit: int = 2**64) -> int:
        """Read an exponential-Golomb code: k zeros, then n + 1 in k + 1 binary digits."""
        start, offset = divmod(self._bit_offset, 8)
        window = "".join(f"{byte:08b}" for byte in self._data[start : start + 18])[offset:]
        length = 2 * window.find("1") + 1
        if not 0 < length <= len(window) or (number := int(window[:length], 2) - 1) > limit:
            raise CorruptDataError("a size is out of range")
        self._bit_offset += length
        return number


def view_bit_patterns(array: np.ndarray) -> np.ndarray:
    """View the bits of each element as an unsigned integer. A scalar becomes a vector."""
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def _compute_histogram(patterns: np.ndarray) -> tuple[SymbolHistogram, list[np.ndarray]] | None:
    """Return a histogram and the symbols of its runs, or None above `MAX_CODEBOOK_SIZE`."""
    flat = patterns.reshape(-1)
    if len(np.unique(flat[:: 1 + flat.size // 2**15])) > MAX_CODEBOOK_SIZE:
        return None
    nonzero = patterns != 0
    codebook, indices = np.unique(patterns[nonzero], return_inverse=True)
    if len(codebook) > MAX_CODEBOOK_SIZE:
        return None
    slice_flags = []
    for axis in range(patterns.ndim) if patterns.ndim > 1 else ():
        slice_flags.append(nonzero.any(axis=tuple(a for a in range(patterns.ndim) if a != axis)))
        nonzero = nonzero.compress(slice_flags[-1], axis)
    histogram = SymbolHistogram(codebook, np.bincount(indices), patterns.shape, nonzero.shape)
    return histogram, [*slice_flags, nonzero.reshape(-1), indices] if len(codebook) else []


def _needs_coding(counts: np.ndarray) -> bool:
    """Return whether a run has more than one distinct symbol. Only then is it coded."""
    return bool(np.count_nonzero(counts) > 1)


def _count_bits(header: list[int], runs: list[np.ndarray]) -> float:
    coded = sum(
        -counts @ np.log2(_make_frequency_table(counts) / _TABLE_TOTAL)
        for counts in filter(_needs_coding, runs)
    )
    return float(coded + sum(2 * (n + 1).bit_length() - 1 for n in header))


def _make_frequency_table(counts: np.ndarray) -> np.ndarray:
    """Scale counts to positive integer frequencies that sum to 2²⁴."""
    table = 1 + counts.astype("int64") * (_TABLE_TOTAL - len(counts)) // counts.sum()
    table[counts.argmax()] += _TABLE_TOTAL - table.sum()
    return table


def _make_entropy_model(counts: np.ndarray) -> constriction.stream.model.Categorical:
    # The best 24-bit table for these probabilities is the table itself, in any library version.
    return constriction.stream.model.Categorical(
        _make_frequency_table(counts) / _TABLE_TOTAL, perfect=True
    )
