"""The matrix product of weights that have a scale for each group.

It mostly works in integers, of which a processor multiplies two or four in the time of one float. A group's dot product
has a fixed order, and the groups are added up in order, so a row's result doesn't depend on the rows beside it.
"""

from typing import Any, Generic, NamedTuple

from kvferry.kernels.cpu import amx
from kvferry.kernels.cpu.emit import F32, VOID, Code, Value
from kvferry.kernels.cpu.products import amx_sums
from kvferry.kernels.cpu.products.coding import Bfloat16Coding, Coding
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.products.product import Product
from kvferry.kernels.cpu.products.scaled_matrix import HALVES
from kvferry.kernels.cpu.products.scaled_sums import Sums
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS
from kvferry.kernels.operands import Activation, Clamp

BLOCK_ROWS = 48  # their sums stay in the first-level cache, beside one group's weights


class WeightArguments(NamedTuple, Generic[T]):
    factors: T
    factor_bytes: T  # of an item
    groups: T
    stream_words: T


def scaled_product(
    module: Any,
    target: Target,
    coding: Coding,
    activation: Activation | Clamp | None,
    gated: bool,
    routed: bool = False,
) -> None:
    _sums_function(module, target, coding)
    code = OperationCode(module, target)
    product, width = Product(code, activation, gated, routed), VECTORS_PER_ITEM * code.lanes
    given = product.given
    weights = code.read(WeightArguments[Value])
    first, end, sums = product.first, product.end, code.stack(F32, BLOCK_ROWS * width)
    with code.loop(0, (end - first) * width, code.lanes) as at:
        (sums + at).store(code.spread(0.0))
    before = product.item * weights.groups
    arguments = (
        end - first,
        weights.groups,
        given.x + first * (4 * coding.record_words),
        product.rows * coding.record_words,
        given.weights + before * (4 * coding.words // HALVES * code.lanes),
        weights.stream_words,
        product.own(weights.factors) + product.item * weights.factor_bytes,
        sums.address,
    )
    with code.abandonable():
        code.call("sums", VOID, *(each.ir for each in arguments))
    with code.loop(first, end) as row:
        product.finish(sums + (row - first) * width, row, product.item * VECTORS_PER_ITEM, VECTORS_PER_ITEM)
    code.finish()


def _sums_function(module: Any, target: Target, coding: Coding) -> None:
    """Group by group, so that each weight comes from memory once and then from the first-level cache.

    A function of its own, or else the activation's constants would take registers from the sums.
    """
    code = Code(module, target, "sums", 8)
    code.function.attributes.add("noinline")
    work = Sums(code, coding)
    if isinstance(coding, Bfloat16Coding):
        amx_sums.in_bfloat16(work)
    elif target.amx and coding.operand_bits == 8:
        with code.when(work.rows >= amx.MOST_ROWS):
            amx_sums.in_bytes(work)
        with code.when(work.rows < amx.MOST_ROWS):
            for group in work.groups():
                work.add(group, range(1, TILE_ROWS + 1), group.reloaded)
    elif coding.unpacks_once:
        with code.when(work.rows.equals(1)):
            for group in work.groups():
                work.add(group, [1], group.held)
        with code.when(work.rows > 1):
            for group in work.groups():
                work.add(group, range(2, TILE_ROWS + 1), group.unpacked())
    else:
        for group in work.groups():
            work.add(group, range(1, TILE_ROWS + 1), group.reloaded)
    code.finish()
