import pytest
import torch

import fnlab
from fnlab.core.user_code import user_line


def line_of(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return user_line(error)
    pytest.fail("nothing was raised")


def library(filename):
    names = {}
    exec(compile("def fail(x):\n    return x.view(7)", filename, "exec"), names)
    return names["fail"]


def test_the_line_is_found_behind_the_error_that_jit_raises():
    def inner(x):
        return x if x.sum() > 0 else -x

    found = line_of(fnlab.jit(lambda x: inner(x) + 1), torch.ones(2))
    number = inner.__code__.co_firstlineno + 1
    assert found == f"{__file__}:{number} (return x if x.sum() > 0 else -x)"


def test_the_users_own_file_is_preferred_to_a_library_and_a_library_to_torch():
    fail = library("/env/site-packages/other/model.py")
    assert "lambda x: fail(x)" in line_of(lambda x: fail(x), torch.ones(2))
    with pytest.raises(RuntimeError) as caught:
        torch.func.vmap(fail)(torch.ones(2, 2))
    error = caught.value.with_traceback(caught.tb.tb_next)
    assert user_line(error) == "/env/site-packages/other/model.py:2"


def test_an_unrelated_error_that_is_being_handled_is_not_blamed():
    try:
        raise KeyError("earlier")
    except KeyError:
        assert line_of(library("<stdin>"), torch.ones(2)) == "<stdin>:2"
