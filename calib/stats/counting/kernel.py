"""The CPU's counting kernel, as LLVM instructions that llvmlite compiles for this processor on first use.

That takes a few hundredths of a second, and needs neither a cache nor a compiler.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from math import inf
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numpy.typing import NDArray

from calib.stats.histogram import (
    DROPPED_BITS,
    INFINITY_BITS,
    KEYS,
    NEGATIVE,
    ROUND_UP,
    Counts,
    Histogram,
    Keys,
)
from calib.stats.summaries import ABOVE, BELOW, LEVELS, MEAN

LANES = 16
# Increments of one counter wait for each other, and half of a Relu's output is zero. So each lane counts its
# zeros in a spare counter past the last key.
SLOTS = KEYS + LANES
# A count is kept as three digits of these many bits, each in an array of its own, and a digit that wraps carries
# into the next. The lowest is small so that a tensor's busy bins fit in the first-level cache.
DIGITS = (8, 8, 32)
# Each lane keeps three extremes of the values' bits, and these are what they start from: the greatest as a
# signed integer, the greatest as an unsigned one, and the least magnitude less one, which zero wraps around.
NO_EXTREMES = (0x80000000, 0, 0xFFFFFFFF)
MAGNITUDE = 0x7FFFFFFF

_CACHE_LINE = 64
_VALUES_PREFETCHED = 1024
# Nearly all values lie within twelve octaves of the largest.
_BUSY_KEYS = 12 * 1024
_WORTH_PREFETCHING = 4096
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()

# Takes the address and number of float32 values, and the addresses of the extremes, of the levels to write for
# these values alone, and of each digit's array.
# Returns how many values it counted: all of them, unless it stopped just before a NaN or an infinity.
Count = Callable[..., int]

_LAYOUT = np.dtype(
    [
        ("extremes", np.uint32, (3, LANES)),
        ("levels", np.float32, len(LEVELS)),
        *((f"digit{i}", f"u{bits // 8}", SLOTS) for i, bits in enumerate(DIGITS)),
    ],
    align=True,
)
# Fewer values than this are counted in less time than it takes to hand the GIL over and get it back.
_WORTH_RELEASING_GIL = 2**14


class Counters:
    """The running count of one tensor's values. Exact up to 2^48 values in a bin. For one thread at a time."""

    def __init__(self) -> None:
        self._kernel = kernel()
        memory = _untouched_zeros(_LAYOUT)
        self._extremes, self._levels, *self._digits = (memory[name][0] for name in _LAYOUT.names or ())
        self._extremes.T[:] = NO_EXTREMES
        self._addresses = [each.ctypes.data for each in (self._extremes, self._levels, *self._digits)]
        self._finite = 0
        self._non_finite = [0, 0, 0]

    def add(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Counts an array of any shape, as float32. Returns its levels, which the next call overwrites."""
        if values.dtype != np.float32 or not values.flags.aligned:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        values = values.ravel("K")
        count = self._kernel.holding_gil if values.size < _WORTH_RELEASING_GIL else self._kernel.releasing_gil
        done = count(values.ctypes.data, values.size, *self._addresses)
        self._finite += done
        if done < values.size:
            rest = values[done:]
            kinds = [np.count_nonzero(found) for found in (np.isnan(rest), rest == inf, rest == -inf)]
            self._non_finite = [
                int(known + more) for known, more in zip(self._non_finite, kinds, strict=True)
            ]
            levels = np.maximum(self._levels.copy(), self.add(rest[np.isfinite(rest)]))
            levels[[ABOVE, BELOW]] += [inf if kinds[0] or infinities else 0 for infinities in kinds[1:]]
            levels[MEAN] = inf
            return levels
        return self._levels

    def histogram(self) -> Histogram:
        """Of all that has been added."""
        signed, unsigned = int(self._extremes[0].view(np.int32).max()), int(self._extremes[1].max())
        smallest = int(self._extremes[2].min()) + 1
        # Only the keys between the smallest magnitude and each sign's largest can be occupied.
        first = smallest >> DROPPED_BITS
        spans = (
            slice(KEYS, SLOTS),
            slice(first, (max(signed, 0) + ROUND_UP >> DROPPED_BITS) + 1),
            slice(NEGATIVE + first, (unsigned + ROUND_UP >> DROPPED_BITS) + 1),
        )
        # Reading an array maps its pages, so the higher digits are read only if some values are missing.
        for digits in range(1, len(DIGITS) + 1):
            keys, counts = self._occupied(spans, digits)
            if counts.sum() == self._finite:
                break
        if zero_lanes := np.count_nonzero(keys[:LANES] >= KEYS):
            keys[zero_lanes - 1], counts[zero_lanes - 1] = 0, counts[:zero_lanes].sum()
            keys, counts = keys[zero_lanes - 1 :], counts[zero_lanes - 1 :]

        minimum, maximum = inf, -inf
        if self._finite:
            nearest_zero = 0.0 if zero_lanes else _as_float(smallest)
            minimum = _as_float(unsigned) if unsigned > MAGNITUDE else nearest_zero
            maximum = _as_float(signed) if signed >= 0 else -nearest_zero
        return Histogram(keys, counts, minimum, maximum, *self._non_finite)

    def _occupied(self, spans: tuple[slice, ...], digits: int) -> tuple[Keys, Counts]:
        keys, counts = [], []
        for span in spans:
            totals: NDArray[Any] = self._digits[0][span]
            for place in range(1, digits):
                totals = totals + (self._digits[place][span].astype(np.int64) << sum(DIGITS[:place]))
            places = (totals != 0).nonzero()[0]
            keys.append(places + span.start)
            counts.append(totals.take(places))
        return np.concatenate(keys, dtype=np.int32), np.concatenate(counts, dtype=np.int64)


def _as_float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


def _untouched_zeros(dtype: np.dtype[Any]) -> NDArray[Any]:
    """One element of zeros, which take memory only where they are written. A tensor uses a tenth of its keys."""
    if sys.platform != "linux":
        return np.zeros(1, dtype)
    pages = mmap.mmap(-1, dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A Linux without huge pages refuses the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype)


@dataclass(frozen=True)
class Kernel:
    """Two ways to call it: for a few values, handing over the GIL costs more than counting does."""

    releasing_gil: Count
    holding_gil: Count
    engine: llvm.ExecutionEngine  # It owns the machine code.


@cache
def kernel() -> Kernel:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every system.
        features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(source())), machine)
    engine.finalize_object()
    address = engine.get_function_address("count")
    types = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_void_p] * (2 + len(DIGITS))
    return Kernel(ctypes.CFUNCTYPE(*types)(address), ctypes.PYFUNCTYPE(*types)(address), engine)


def source() -> ir.Module:
    """Whole vectors first, and then what is left, one value at a time."""
    module = ir.Module()
    arguments = _I32.as_pointer(), _I64, *(ir.IntType(bits).as_pointer() for bits in (32, 32, *DIGITS))
    function = ir.Function(module, ir.FunctionType(_I64, arguments), "count")
    code = ir.IRBuilder(function.append_basic_block())
    _prefetch_counters(code)
    position, vectors = _count_vectors(code, _I64(0), LANES)
    position, rest = _count_vectors(code, position, 1)
    _store_levels(code, *(some + more for some, more in zip(vectors, rest, strict=True)))
    code.ret(position)
    return module


def _store_levels(
    code: ir.IRBuilder, signed: list[ir.Value], unsigned: list[ir.Value], sums: list[ir.Value]
) -> None:
    """From each lane's extremes and sum of magnitudes, as the bits of three floats."""
    _, size, _, levels, *_ = code.function.args
    above = reduce(partial(_greater, code, code.icmp_signed), signed, _I32(0))
    lowest = reduce(partial(_greater, code, code.icmp_unsigned), unsigned, _I32(MAGNITUDE + 1))
    mean = code.fdiv(
        reduce(code.fadd, sums), code.sitofp(_greater(code, code.icmp_signed, size, _I64(1)), _F32)
    )
    for level, bits in enumerate((above, code.and_(lowest, _I32(MAGNITUDE)), code.bitcast(mean, _I32))):
        code.store(bits, code.gep(levels, [_I64(level)]))


def _prefetch_counters(code: ir.IRBuilder) -> None:
    """The forward pass has pushed the busy counters out of the cache, and in order they come back fastest."""
    _, size, extremes, _, counters, *_ = code.function.args
    with code.if_then(code.icmp_signed(">=", size, _I64(_WORTH_PREFETCHING))):
        # The first lane's extremes are near enough to each sign's largest key.
        tops = [code.load(code.gep(extremes, [_I64(row * LANES)])) for row in (0, 1)]
        tops = [code.gep(counters, [code.lshr(top, _I32(DROPPED_BITS))]) for top in tops]
        before, loop, end = code.block, code.append_basic_block(), code.append_basic_block()
        code.branch(loop)
        code.position_at_end(loop)
        offset = code.phi(_I64)
        for top in tops:
            _prefetch(code, code.gep(top, [offset]))
        following = code.add(offset, _I64(_CACHE_LINE))
        offset.add_incoming(_I64(-_BUSY_KEYS), before)
        offset.add_incoming(following, loop)
        code.cbranch(code.icmp_signed("<", following, _I64(0)), loop, end)
        code.position_at_end(end)


def _count_vectors(code: ir.IRBuilder, start: ir.Value, lanes: int) -> tuple[ir.Value, list[list[ir.Value]]]:
    """A loop over `lanes` values at a time from `start`. Returns where it ends, and the lanes for `_store_levels`."""
    values, size, extremes, _, *digits = code.function.args
    vector, floats = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes)

    def vector_at(array: ir.Value, index: ir.Value) -> ir.Value:
        return code.bitcast(code.gep(array, [index]), vector.as_pointer())

    homes = [vector_at(extremes, _I64(row * LANES)) for row in range(len(NO_EXTREMES))]
    initial = [start, *map(vector, NO_EXTREMES[:2]), code.load(homes[2], align=4), floats(0.0)]
    before = code.block
    loop, check, count, end = (code.append_basic_block() for _ in range(4))
    code.branch(loop)

    code.position_at_end(loop)
    state = position, signed, unsigned, least, total = [code.phi(value.type) for value in initial]
    following = code.add(position, _I64(lanes))
    code.cbranch(code.icmp_signed("<=", following, size), check, end)

    code.position_at_end(check)
    bits = code.load(vector_at(values, position), align=4)
    magnitudes = code.and_(bits, vector(MAGNITUDE))
    non_finite = code.bitcast(code.icmp_signed(">=", magnitudes, vector(INFINITY_BITS)), ir.IntType(lanes))
    code.cbranch(code.icmp_unsigned("==", non_finite, non_finite.type(0)), count, end)

    code.position_at_end(count)
    _prefetch(code, code.gep(values, [code.add(position, _I64(_VALUES_PREFETCHED))]))
    keys = code.lshr(code.add(bits, vector(ROUND_UP)), vector(DROPPED_BITS))
    is_zero = code.icmp_signed("==", magnitudes, vector(0))
    slots = code.select(is_zero, vector(list(range(KEYS, KEYS + lanes))), keys)
    less_one = code.sub(magnitudes, vector(1))
    updated = [
        following,
        _greater(code, code.icmp_signed, bits, signed),
        _greater(code, code.icmp_unsigned, bits, unsigned),
        code.select(code.icmp_unsigned("<", less_one, least), less_one, least),
        code.fadd(total, code.bitcast(magnitudes, floats)),
    ]
    for slot in [code.zext(code.extract_element(slots, _I32(lane)), _I64) for lane in range(lanes)]:
        _increment(code, digits, slot)
    for variable, first, then in zip(state, initial, updated, strict=True):
        variable.add_incoming(first, before)
        variable.add_incoming(then, code.block)
    code.branch(loop)

    code.position_at_end(end)
    for extreme, compare, home in (
        (signed, code.icmp_signed, homes[0]),
        (unsigned, code.icmp_unsigned, homes[1]),
    ):
        code.store(_greater(code, compare, extreme, code.load(home, align=4)), home, align=4)
    code.store(least, homes[2], align=4)
    return position, [
        [code.extract_element(each, _I32(lane)) for lane in range(lanes)]
        for each in (signed, unsigned, total)
    ]


def _greater(code: ir.IRBuilder, compare: Callable[..., ir.Value], a: ir.Value, b: ir.Value) -> ir.Value:
    return code.select(compare(">", a, b), a, b)


def _increment(code: ir.IRBuilder, digits: list[ir.Value], slot: ir.Value) -> None:
    address = code.gep(digits[0], [slot])
    digit = code.load(address)
    digit = code.add(digit, digit.type(1))
    code.store(digit, address)
    if digits[1:]:
        with code.if_then(code.icmp_unsigned("==", digit, digit.type(0)), likely=False):
            _increment(code, digits[1:], slot)


def _prefetch(code: ir.IRBuilder, address: ir.Value) -> None:
    """Asks for an address to be cached. One that is out of bounds is harmless."""
    address = code.bitcast(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    to_read, second_level, as_data = _I32(0), _I32(2), _I32(1)
    prefetch = code.module.declare_intrinsic("llvm.prefetch", [address.type], signature)
    code.call(prefetch, [address, to_read, second_level, as_data])
