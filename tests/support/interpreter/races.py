"""Finds two accesses to one address, at least one of them a write, that a GPU could make in either order.

Programs are ordered only by atomics that release and acquire, and the lanes of a program only by a barrier. A lane is
a place in a tile of a given shape, since Triton gives such tiles one layout. Every thread loads a scalar.
"""

from collections import defaultdict

import numpy as np

from tests.support.interpreter.accesses import Kind


def find_races(accesses):
    """Yields an earlier access, a later one, and the addresses at which they race."""
    written = {access.argument.storage for access in accesses if access.kind is not Kind.LOAD}
    by_storage = defaultdict(list)
    for access in accesses:
        if access.argument.storage in written:
            by_storage[access.argument.storage].append(access)
    for sharing in by_storage.values():
        yield from _races_in_storage(sharing)


def _races_in_storage(accesses):
    unit = min(access.width for access in accesses)  # arguments of different types may share a storage
    addresses = [_in_units(access, unit) for access in accesses]
    source = np.repeat(np.arange(len(accesses)), [len(each) for each in addresses])
    addresses = np.concatenate(addresses)

    order = np.argsort(addresses, kind="stable")
    is_new_address = _starts_of_runs(addresses[order])
    if is_new_address.all():
        return
    programs = {}
    program = np.array([programs.setdefault(access.program, len(programs)) for access in accesses])
    is_write = np.array([access.kind is not Kind.LOAD for access in accesses])
    first, second = _neighbours(is_new_address, program[source[order]], is_write[source[order]])
    first, second = order[first], order[second]

    is_store = np.array([access.kind is Kind.STORE for access in accesses])
    bits = np.concatenate([_bits(access, unit) for access in accesses])
    same_value = is_store[source[first]] & is_store[source[second]] & (bits[first] == bits[second])
    first, second = first[~same_value], second[~same_value]

    lanes = np.concatenate([np.flatnonzero(access.mask).repeat(access.width // unit) for access in accesses])
    pairs = source[first] * len(accesses) + source[second]
    by_pair = np.argsort(pairs, kind="stable")
    for group in np.split(by_pair, np.flatnonzero(_starts_of_runs(pairs[by_pair])))[1:]:
        ones, others = first[group], second[group]
        earlier, later = accesses[source[ones[0]]], accesses[source[others[0]]]
        if _are_ordered(earlier, later):
            continue
        if _share_lanes(earlier, later):
            ones = ones[lanes[ones] != lanes[others]]
        if len(ones):
            yield earlier, later, addresses[ones]


def _in_units(access, unit):
    return (access.addresses[:, None] + np.arange(0, access.width, unit)).ravel()


def _bits(access, unit):
    if access.stored is None:
        return np.zeros(len(access.addresses) * access.width // unit, f"u{unit}")
    return access.stored.view(f"u{unit}")


def _starts_of_runs(values):
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def _neighbours(is_new_address, program, is_write):
    """Pairs each entry with the nearest writes to its address on both sides, and with the nearest by other programs.

    Entries are sorted by address and then by time, so those of one program lie together.
    """
    count = len(is_write)
    entry, address = np.arange(count), np.cumsum(is_new_address)
    # Both are indexed by the gap before an entry.
    write_before = np.concatenate([[-1], np.maximum.accumulate(np.where(is_write, entry, -1))])
    write_after = np.concatenate([np.minimum.accumulate(np.where(is_write, entry, count)[::-1])[::-1], [count]])
    is_new_program = is_new_address | _starts_of_runs(program)
    bounds, run = np.append(np.flatnonzero(is_new_program), count), np.cumsum(is_new_program) - 1
    address = np.append(address, 0)  # for "no such write", which is -1 or `count`

    firsts, seconds = [], []
    for first, second in [
        (write_before[:-1], entry),
        (entry, write_after[1:]),
        (write_before[bounds[run]], entry),
        (entry, write_after[bounds[run + 1]]),
    ]:
        same_address = address[first] == address[second]
        firsts.append(first[same_address])
        seconds.append(second[same_address])
    return np.concatenate(firsts), np.concatenate(seconds)


def _are_ordered(earlier, later):
    if earlier.kind is later.kind is Kind.ATOMIC:
        return True
    if earlier.program == later.program:
        return earlier.barriers < later.barriers
    # One thread makes an atomic, so it releases the other threads' accesses only after a barrier.
    release = later.acquired.get(earlier.program)
    return release is not None and (earlier is release or earlier.barriers < release.barriers)


def _share_lanes(earlier, later):
    if earlier.program != later.program or earlier.mask.squeeze().shape != later.mask.squeeze().shape:
        return False
    return earlier.mask.size > 1 or Kind.LOAD not in (earlier.kind, later.kind)
