"""`jit` equals eager on generated programs: results, writes to inputs, strides and sharing."""

import pytest

from tests.compile import random_programs


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_traced_programs_equal_eager(first):
    for seed in range(first, first + 15):
        random_programs.check([seed], donate=seed % 2)


@pytest.mark.parametrize("seed", [110, 159])
def test_a_write_that_a_loops_body_reads_first_is_also_seen_after_the_loop(seed):
    random_programs.check([seed], donate=seed % 2)


@pytest.mark.compiled
@pytest.mark.parametrize("donate", [False, True])
def test_compiled_programs_equal_eager(donate):
    """Each scan adds two stages to compile, so only one program of the many has one."""
    seeds = range(2000, 3000) if donate else range(1000, 2000)
    scans = {seed: random_programs.source(seed, 5).count("scan") for seed in seeds}
    chosen = [seed for seed in seeds if not scans[seed]][:16]
    chosen.insert(8, next(seed for seed in seeds if scans[seed] == 1))
    random_programs.check(chosen, donate, length=5)
