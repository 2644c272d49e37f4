"""The CPU's counting kernel, as LLVM instructions that llvmlite compiles for this processor on first use.

That takes a few hundredths of a second and needs no cache. Numba takes a second and 80 MB more just to load
the same kernel from its cache, which is a tenth of a short run.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm
from llvmlite import ir

from calib.stats.histogram import DROPPED_BITS, INFINITY_BITS, KEYS, ROUND_UP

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
_I32, _I64 = ir.IntType(32), ir.IntType(64)

# Takes the address and number of float32 values, and the addresses of the extremes and of each digit's array.
# Returns how many values it counted: all of them, unless it stopped just before a NaN or an infinity.
Count = Callable[..., int]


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
    types = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(DIGITS))
    return Kernel(ctypes.CFUNCTYPE(*types)(address), ctypes.PYFUNCTYPE(*types)(address), engine)


def source() -> ir.Module:
    """Whole vectors first, and then what is left, one value at a time."""
    module = ir.Module()
    arguments = _I32.as_pointer(), _I64, *(ir.IntType(bits).as_pointer() for bits in (32, *DIGITS))
    function = ir.Function(module, ir.FunctionType(_I64, arguments), "count")
    code = ir.IRBuilder(function.append_basic_block())
    _prefetch_counters(code)
    code.ret(_count_vectors(code, _count_vectors(code, _I64(0), LANES), 1))
    return module


def _prefetch_counters(code: ir.IRBuilder) -> None:
    """The forward pass has pushed the busy counters out of the cache, and in order they come back fastest."""
    _, size, extremes, counters, *_ = code.function.args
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


def _count_vectors(code: ir.IRBuilder, start: ir.Value, lanes: int) -> ir.Value:
    """A loop over `lanes` values at a time from `start`. Returns the position at which it ends."""
    values, size, extremes, *digits = code.function.args
    vector = ir.VectorType(_I32, lanes)

    def vector_at(array: ir.Value, index: ir.Value) -> ir.Value:
        return code.bitcast(code.gep(array, [index]), vector.as_pointer())

    homes = [vector_at(extremes, _I64(row * LANES)) for row in range(len(NO_EXTREMES))]
    initial = [start, *(code.load(home, align=4) for home in homes)]
    before = code.block
    loop, check, count, end = (code.append_basic_block() for _ in range(4))
    code.branch(loop)

    code.position_at_end(loop)
    state = position, signed, unsigned, least = [code.phi(value.type) for value in initial]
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
        code.select(code.icmp_signed(">", bits, signed), bits, signed),
        code.select(code.icmp_unsigned(">", bits, unsigned), bits, unsigned),
        code.select(code.icmp_unsigned("<", less_one, least), less_one, least),
    ]
    for slot in [code.zext(code.extract_element(slots, _I32(lane)), _I64) for lane in range(lanes)]:
        _increment(code, digits, slot)
    for variable, first, then in zip(state, initial, updated, strict=True):
        variable.add_incoming(first, before)
        variable.add_incoming(then, code.block)
    code.branch(loop)

    code.position_at_end(end)
    for extreme, home in zip(state[1:], homes, strict=True):
        code.store(extreme, home, align=4)
    return position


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
