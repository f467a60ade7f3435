"""Kernels that are right for their example and wrong for other arguments, and sound ones with preconditions.

Each kernel takes `is_faulty` first. `FAULTS` and `SOUND` hold their references and examples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F


@dataclass
class Sample:
    reference: Callable
    kernel: Callable  # (is_faulty) -> a new kernel, with no memory of earlier calls
    example: Callable  # () -> arguments on which the faulty kernel is right
    family: str = ""  # the one that finds the fault
    words: tuple[str, ...] = ()  # of the cause
    kwargs: dict = field(default_factory=dict)


FAULTS: dict[str, Sample] = {}
SOUND: dict[str, Sample] = {}
NUMBERS, INTEGERS, FLOATS = "numbers and flags", "integers and masks", "other dtypes and thresholds"
PAIRS, BACKWARD, SEQUENCE = "two conditions at once", "backward passes", "calls in sequence"


def fault(reference, example, family, *words, has_state=False, **kwargs):
    def add(kernel):
        function = getattr(kernel, "apply", kernel)
        make = kernel if has_state else lambda is_faulty: partial(function, is_faulty)
        FAULTS[kernel.__name__] = Sample(reference, make, example, family, words, kwargs)
        return kernel

    return add


def sound(reference, example):
    def add(kernel):
        SOUND[kernel.__name__] = Sample(reference, lambda _: kernel, example)
        return kernel

    return add


def randn(*shape, grad=False, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def expect(condition):
    """Stand for a kernel that reads out of bounds: no audit may take this for a refusal."""
    if not condition:
        raise RuntimeError("a precondition was broken")


# Numbers and flags


def limited_swiglu(gate, up, limit=0.0):
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


@fault(limited_swiglu, lambda: (randn(6, 20), randn(6, 20), 0.0), NUMBERS, "limit=1.0", 'keep=["limit"]')
def never_clamps(is_faulty, gate, up, limit=0.0):
    return limited_swiglu(gate, up, 0.0 if is_faulty else limit)


def tempered(x, scale):
    return (x * scale).softmax(-1)


@fault(tempered, lambda: (randn(3, 10), 0.5), NUMBERS, "ignores the option scale")
def constant_scale(is_faulty, x, scale):
    return tempered(x, 0.5 if is_faulty else scale)


def rolled(x, SHIFT):
    return x.roll(1, -1) if SHIFT >= 37 else x * SHIFT


@fault(rolled, lambda: (randn(3, 10), 4), NUMBERS, "SHIFT=37")
def threshold_off_by_one(is_faulty, x, SHIFT):
    return x.roll(1, -1) if 37 + is_faulty <= SHIFT else x * SHIFT


def summed(x, reverse=False):
    return x.flip(-1).cumsum(-1).flip(-1) if reverse else x.cumsum(-1)


@fault(summed, lambda: (randn(3, 10),), NUMBERS, "reverse=True")
def flag_that_the_example_omits(is_faulty, x, reverse=False):
    return summed(x, reverse and not is_faulty)


def leaky(x, is_leaky, slope):
    return F.leaky_relu(x, slope) if is_leaky else x.relu()


@fault(leaky, lambda: (randn(3, 10), False, 0.25), NUMBERS, "is_leaky=True", "slope=")
def number_under_a_flag(is_faulty, x, is_leaky, slope):
    return leaky(x, is_leaky, 0.25 if is_faulty else slope)


def pooled(x, how):
    if how == "max":
        return x.amax(-1)
    return x.mean(-1) if how == "mean" else x.sum(-1)


@fault(pooled, lambda: (randn(3, 10),), NUMBERS, "how=mean", how="max")
def one_word_only(is_faulty, x, how):
    return pooled(x, "sum" if is_faulty and how == "mean" else how)


@fault(tempered, lambda: (randn(3, 10), 0.5), SEQUENCE, "same shapes", "scale=", has_state=True)
def plan_forgets_the_number(is_faulty):
    plans = {}
    return lambda x, scale: tempered(x, plans.setdefault((x.shape, None if is_faulty else scale), scale))


# Integers and masks


def drafted(probs, tokens):
    return torch.where(tokens >= 0, probs.gather(1, tokens.clamp(min=0)[:, None])[:, 0], 0.0)


@fault(drafted, lambda: (randn(6, 50).softmax(1), ints(3, 41, 0, 17, 8, 29)), INTEGERS, "-1 in tokens")
def placeholder_wraps(is_faulty, probs, tokens):
    picked = probs[torch.arange(len(tokens)), tokens]
    return picked if is_faulty else picked.masked_fill(tokens < 0, 0.0)


def mean_loss(logits, target):
    return F.cross_entropy(logits, target)


@fault(mean_loss, lambda: (randn(6, 11), ints(3, 1, 0, 7, 8, 2)), INTEGERS, "-100 in target")
def counts_ignored_rows(is_faulty, logits, target):
    return F.cross_entropy(logits, target, reduction="sum") / (len(target) if is_faulty else (target != -100).sum())


def stored_in_a_loop(rows, cache, slots):
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot >= 0:
            cache[slot] = row
    return cache


def slots_example():
    return randn(4, 6), randn(19, 6), ints(7, 2, 11, 5)


@fault(stored_in_a_loop, slots_example, INTEGERS, "-1 in slots")
def stores_padding(is_faulty, rows, cache, slots):
    real = (slots >= 0) | is_faulty
    expect(is_faulty or len(slots[real].unique()) == real.sum())
    return cache.index_put_((slots[real],), rows[real])


def turned(x, positions, rates):
    return x * (positions.float()[:, None] * rates).cos()


@fault(
    turned, lambda: (randn(12, 16), torch.arange(12), 0.6 ** torch.arange(16.0)), INTEGERS, "300 to 311 in positions"
)
def narrow_positions(is_faulty, x, positions, rates):
    return turned(x, positions.bfloat16() if is_faulty else positions, rates)


def remaining(lengths, consumed):
    return torch.where(lengths > 0, (lengths - consumed).clamp(min=0), 0)


@fault(remaining, lambda: (ints(40, 17, 95, 8, 23, 61), ints(0, 2, 1, 0, 3, 2)), INTEGERS, "0 in lengths")
def negative_remainder(is_faulty, lengths, consumed):
    return lengths - consumed if is_faulty else (lengths - consumed).clamp(min=0) * (lengths > 0)


def segment_maxima(x, offsets):
    spans = zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    return torch.stack([x[start:end].amax(0) if end > start else x.new_zeros(x.shape[1]) for start, end in spans])


def offsets_example():
    return randn(12, 6), ints(0, 3, 7, 12, dtype=torch.int32)


@fault(segment_maxima, offsets_example, INTEGERS, "in offsets")
def empty_segment(is_faulty, x, offsets):
    owner = torch.repeat_interleave(offsets.diff().long())[:, None].expand(x.shape)
    start = x.new_full((len(offsets) - 1, x.shape[1]), -torch.inf if is_faulty else 0.0)
    return start.scatter_reduce(0, owner, x, "amax", include_self=False)


def dequantised(scale, codes):
    return codes.float() * scale


@fault(
    dequantised,
    lambda: (randn(10), torch.randint(-8, 8, (3, 10), dtype=torch.int8)),
    INTEGERS,
    "-128 to 127 in codes",
    'keep=["codes"]',
)
def four_bits_only(is_faulty, scale, codes):
    return dequantised(scale, codes << 4 >> 4 if is_faulty else codes)


def short_conv(x, state, has_history):
    return torch.cat([torch.where(has_history[:, None], state, 0.0)[:, None], x], 1)[:, :-1] + x


def history_example():
    return randn(3, 7, 10), randn(3, 10), torch.ones(3, dtype=torch.bool)


@fault(short_conv, history_example, INTEGERS, "False in has_history")
def stale_history(is_faulty, x, state, has_history):
    return short_conv(x, state, has_history | is_faulty)


def added_up(x, index, total):
    return total.index_add(0, index, x)


@fault(added_up, lambda: (randn(5, 4), ints(6, 2, 0, 8, 3), randn(9, 4)), INTEGERS, "in index")
def loses_repeats(is_faulty, x, index, total):
    return total.index_put((index,), total[index] + x) if is_faulty else total.index_put((index,), x, accumulate=True)


def looked_up(table, tokens):
    return F.embedding(tokens, table)


def lookup_example():
    return randn(30, 8, grad=True), ints(4, 17, 2, 9, 21)


@fault(looked_up, lookup_example, "awkward sizes", "beyond a size", "257")
def tokens_in_one_byte(is_faulty, table, tokens):
    return table[tokens % 256 if is_faulty else tokens]


# Floating-point arguments of another dtype, and thresholds


def scaled(x, scale):
    return (x.float() * scale).to(x.dtype)


@fault(scaled, lambda: (randn(3, 10).half(), torch.ones(10)), FLOATS, "in scale")
def ignores_the_float32_scale(is_faulty, x, scale):
    return x.clone() if is_faulty else scaled(x, scale)


def stepped(x, state):
    return state + x.float()


@fault(stepped, lambda: (randn(3, 10).bfloat16(), torch.zeros(3, 10)), FLOATS, "in state")
def narrow_state(is_faulty, x, state):
    return stepped(x, state.bfloat16().float() if is_faulty else state)


def gated_beyond(x):
    return torch.where(x >= 448, 0.0, x)


@fault(gated_beyond, lambda: (randn(3, 10),), FLOATS, "in x")
def strict_comparison(is_faulty, x):
    return x.masked_fill(x > 448 if is_faulty else x >= 448, 0.0)


# Optional arguments


def first_step(x, state, has_history=None):
    return x.clone() if has_history is None else x + torch.where(has_history[:, None], state, 0.0)


@fault(first_step, lambda: (randn(4, 10), randn(4, 10), ints(1, 0, 1, 0).bool()), NUMBERS, "has_history absent")
def absent_flags(is_faulty, x, state, has_history=None):
    return x + state if is_faulty and has_history is None else first_step(x, state, has_history)


def shifted_up(x, by=1.0):
    return x + by


@fault(shifted_up, lambda: (randn(4, 10),), NUMBERS, "by absent", has_state=True, by=2.0)
def another_default(is_faulty):
    default = 0.0 if is_faulty else 1.0
    return lambda x, by=default: by + x


# Values that depend on an index


def losses(logits, targets):
    return F.cross_entropy(logits.float(), targets, reduction="none")


@fault(
    losses,
    lambda: (randn(6, 300, grad=True, dtype=torch.bfloat16), torch.randint(300, (6,))),
    "values at an index",
    "gradient",
)
class RoundsTheProbability(torch.autograd.Function):
    @staticmethod
    def forward(ctx, is_faulty, logits, targets):
        ctx.is_faulty = is_faulty
        ctx.save_for_backward(logits, targets)
        return losses(logits, targets)

    @staticmethod
    def backward(ctx, dy):
        logits, targets = ctx.saved_tensors
        dx, rows = logits.float().softmax(1) * dy[:, None], (targets != -100).nonzero()[:, 0]
        dx = dx.to(logits.dtype).float() if ctx.is_faulty else dx
        dx[rows, targets[rows]] -= dy[rows]
        return None, dx.masked_fill((targets == -100)[:, None], 0.0).to(logits.dtype), None


def surprise(logits, targets):
    return -logits.log_softmax(1).gather(1, targets[:, None])


@fault(
    surprise,
    lambda: (randn(6, 30), torch.randint(30, (6,))),
    "values at an index",
    "-100 added",
)
def floor_under_the_probability(is_faulty, logits, targets):
    return surprise(logits, targets).clamp(max=69.0 if is_faulty else torch.inf)


# Two conditions at once


def scaled_add(a, b, c, beta=0.5):
    return a @ b if beta == 0 else a @ b + beta * c


@fault(scaled_add, lambda: (randn(6, 20), randn(20, 9), randn(6, 9), 0.5), PAIRS, "beta=0.0", "nan in c")
def zero_times_nan(is_faulty, a, b, c, beta=0.5):
    return a @ b + beta * c if is_faulty or beta != 0 else a @ b


def centred(x, groups):
    parts = x.unflatten(-1, (groups, -1))
    return (parts - parts.amax(-1, keepdim=True)).flatten(-2)


@fault(centred, lambda: (randn(5, 24), 1), PAIRS, "groups=", "(row) is 1")
def one_row_has_one_group(is_faulty, x, groups):
    return centred(x, 1 if is_faulty and len(x) == 1 else groups)


@fault(short_conv, history_example, PAIRS, "masked", "has_history")
def masks_by_a_product(is_faulty, x, state, has_history):
    return short_conv(x, state * has_history[:, None], has_history | is_faulty)


# The backward pass


@fault(torch.sin, lambda: (randn(6, 20, grad=True),), BACKWARD, "second backward pass")
class WorksInItsSavedBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, is_faulty, x):
        ctx.is_faulty = is_faulty
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        (slope,) = ctx.saved_tensors
        return None, slope.data.mul_(dy).clone() if ctx.is_faulty else slope * dy


def projected(x, weight):
    return x @ weight.T


@fault(projected, lambda: (randn(6, 20, grad=True), randn(9, 20, grad=True)), BACKWARD, "x frozen")
class SkipsWithItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, is_faulty, x, weight):
        ctx.is_faulty = is_faulty
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return None, dy @ weight, None if ctx.is_faulty and not ctx.needs_input_grad[1] else dy.T @ x


# Calls in sequence


def doubled(x):
    return 2 * x


def replaying(key_of):
    plan = {}

    def kernel(x):
        if plan.get("key") != key_of(x):
            plan.update(key=key_of(x), source=x)
        y = torch.zeros_like(x)
        y[: len(plan["source"])] = 2 * plan["source"][: len(x)]
        return y

    return kernel


@fault(doubled, lambda: (randn(6, 20),), SEQUENCE, "another view", has_state=True)
def plan_forgets_strides(is_faulty):
    return replaying(lambda x: (x.data_ptr(), x.shape, None if is_faulty else x.stride()))


@fault(doubled, lambda: (randn(6, 20),), SEQUENCE, "first rows", has_state=True)
def plan_forgets_rows(is_faulty):
    return replaying(lambda x: (x.data_ptr(), x.stride(), None if is_faulty else x.shape))


@fault(doubled, lambda: (randn(6, 20),), SEQUENCE, "later call", has_state=True)
def hands_out_one_buffer(is_faulty):
    pool = {}
    return lambda x: pool.setdefault(x.shape, torch.empty(x.shape)).copy_(2 * x) if is_faulty else x + x


# Sound kernels that rely on ordinary preconditions


def segment_sums(x, offsets, max_seqlen):
    return torch.stack([x[offsets[at] : offsets[at + 1]].sum(0) for at in range(len(offsets) - 1)])


@sound(segment_sums, lambda: (*offsets_example(), 5))
def sorted_offsets(x, offsets, max_seqlen):
    expect(offsets[0] == 0 and offsets[-1] == len(x) and (offsets.diff() >= 0).all())
    expect(len(offsets) > 1 and offsets.diff().max() <= max_seqlen)
    owner = torch.repeat_interleave(offsets.diff().long())
    return x.new_zeros(len(offsets) - 1, x.shape[1]).double().index_add(0, owner, x.double()).to(x.dtype)


def stored(rows, cache, slots):
    cache[slots] = rows
    return cache


@sound(stored, slots_example)
def distinct_slots(rows, cache, slots):
    expect(len(slots.unique()) == len(slots) and (slots >= 0).all())
    return cache.index_copy_(0, slots.flip(0), rows.flip(0))


def stored_in_blocks(rows, cache, slots):
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
    return cache


@sound(stored_in_blocks, lambda: (randn(4, 6), randn(5, 8, 6), ints(37, 2, 11, 25)))
def distinct_slots_in_blocks(rows, cache, slots):
    expect(len(slots.unique()) == len(slots) and (slots >= 0).all())
    return cache.copy_(cache.flatten(0, 1).index_copy(0, slots, rows).view(cache.shape))


@sound(looked_up, lookup_example)
def indices_within_the_table(table, tokens):
    expect(((tokens >= 0) & (tokens < len(table))).all())
    return table.index_select(0, tokens)


def block_maxima(x, block):
    return F.pad(x, (0, -x.shape[1] % block), value=-torch.inf).unflatten(1, (-1, block)).amax(2)


@sound(block_maxima, lambda: (randn(3, 40), 16))
def checked_block_size(x, block):
    if block != 16:
        raise ValueError("the block size must be 16")
    return block_maxima(x, 16)


@sound(lambda x, block=64: x.abs(), lambda: (randn(3, 40), 128))
def tuned_block_size(x, block):
    expect(block == 128)
    return x.abs()


def last_tokens(x, lengths):
    return x[torch.arange(len(x)), lengths - 1]


@sound(last_tokens, lambda: (randn(4, 7, 5), ints(3, 7, 1, 6)))
def lengths_of_at_least_one(x, lengths):
    return x.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]


def masked_weights(scores, lengths):
    return scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], -1e30).softmax(1)


@sound(masked_weights, lambda: (randn(4, 9), ints(3, 8, 1, 6)))
def lengths_within_the_row(scores, lengths):
    expect(((lengths > 0) & (lengths <= scores.shape[1])).all())
    return masked_weights(scores, lengths)


def by_expert(x, weights, counts):
    return torch.cat([rows * weight for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


@sound(by_expert, lambda: (randn(12, 6), randn(4, 6), ints(5, 2, 4, 1)))
def counts_that_add_up(x, weights, counts):
    return x * weights.repeat_interleave(counts, 0, output_size=len(x))


def routed(x, weights, experts):
    y = torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        y = torch.where((experts == expert)[:, None], x * weight, y)
    return y


@sound(routed, lambda: (randn(7, 6), randn(4, 6), ints(3, 0, 1, 1, 2, 0, 3)))
def experts_that_exist(x, weights, experts):
    return x * weights.index_select(0, experts)


def masked_sums(x, mask):
    return torch.where(mask.bool(), x, 0.0).sum(1)


@sound(masked_sums, lambda: (randn(3, 9), (torch.arange(9) < ints(4, 9, 6)[:, None]).long()))
def padding_on_the_right(x, mask):
    return masked_sums(x, torch.arange(x.shape[1]) < mask.sum(1, keepdim=True))


@sound(lambda x, cap: cap * (x / cap).tanh(), lambda: (randn(3, 9), 30.0))
def cap_that_is_not_zero(x, cap):
    expect(cap)
    return (x / cap).tanh() * cap


@sound(lambda x, bias=None: x if bias is None else x + bias, lambda: (randn(3, 9), randn(9)))
def bias_that_it_requires(x, bias):
    return bias.add(x)


def paged(q, cache, table, lengths):
    rows = [cache[table[at]].flatten(0, 1)[:length] for at, length in enumerate(lengths.tolist())]
    return torch.stack([own.amax(0) for own in rows]) * q


@sound(paged, lambda: (randn(3, 6), randn(11, 4, 6), ints(7, 2, 9, 0, 5, 3).view(3, 2), ints(7, 2, 5)))
def lengths_within_the_table(q, cache, table, lengths):
    expect((lengths <= table.shape[1] * cache.shape[1]).all() and (table >= 0).all())
    return paged(q, cache, table, lengths)


def bag_sums(tokens, table, starts):
    ends = [*starts.tolist()[1:], len(tokens)]
    return torch.stack([table[tokens[start:end]].sum(0) for start, end in zip(starts.tolist(), ends, strict=True)])


@sound(bag_sums, lambda: (torch.randint(20, (11,)), randn(20, 6), ints(0, 3, 4, 8)))
def torchs_embedding_bag(tokens, table, starts):
    return F.embedding_bag(tokens, table, starts, mode="sum")


@sound(lambda x, length: x[:, :length].amax(1), lambda: (randn(3, 9), torch.tensor(9)))
def length_in_a_scalar_tensor(x, length):
    return x.narrow(1, 0, int(length)).amax(1)
