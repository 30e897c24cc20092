import random

import pytest

from kimi_launch.orchestrator.controller.group.domains import share_out


def domains_of(domains, wanted):
    bundles = share_out(domains, wanted)
    assert sorted(bundles) == list(range(len(domains)))
    return ["".join(sorted({domains[bundles[node]] for node in nodes})) for nodes in wanted]


@pytest.mark.parametrize(
    ("domains", "wanted", "expected"),
    [
        ("abababab", [[0, 1, 2, 3], [4, 5, 6, 7]], ["a", "b"]),
        ("aabbbb", [[0, 1], [2, 3, 4, 5]], ["a", "b"]),
        ("aaabbb", [[0, 1], [2, 3], [4, 5]], ["a", "b", "ab"]),
        ("ab", [[0], [0], [1], [1]], ["a", "a", "b", "b"]),  # Two instances share each node.
    ],
)
def test_an_instance_stays_inside_one_domain_where_it_can(domains, wanted, expected):
    assert domains_of(domains, wanted) == expected


@pytest.mark.parametrize("seed", range(20))
def test_as_many_equal_instances_as_possible_are_whole(seed):
    chance = random.Random(seed)
    size, count = chance.randint(1, 5), chance.randint(2, 6)
    domains = chance.choices("abc", k=size * count)
    placed = domains_of(domains, [range(first, first + size) for first in range(0, len(domains), size)])
    assert sum(len(each) == 1 for each in placed) == sum(domains.count(each) // size for each in "abc")
