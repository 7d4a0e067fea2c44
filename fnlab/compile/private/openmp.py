"""Carrying a C++ exception out of an OpenMP loop, where it would otherwise end the process.

Inductor checks each index that it reads from a tensor, and throws if that is out of range.
"""

import itertools
import re

_DECLARATION = "static std::exception_ptr failure;"
_CATCH = 'catch (...) { _Pragma("omp critical") failure = std::current_exception(); }'
RETHROW = "if (auto caught = failure) { failure = nullptr; std::rethrow_exception(caught); }"
_SHARED_BLOCK = re.compile(r"#pragma omp (?:single|for(?: collapse\((\d+)\))?)$", re.MULTILINE)
_OPENING_BRACE = re.compile(r"^( *)\{$", re.MULTILINE)


def catch_in_parallel_blocks(source: str) -> str:
    """Make a kernel keep what its threads throw. Run `RETHROW` after each call of it."""
    pragmas = list(_SHARED_BLOCK.finditer(source)) if "TORCH_CHECK" in source else []
    for pragma in reversed(pragmas):
        # Nothing may stand between collapsed loops, so the body of the innermost one is wrapped.
        braces = _OPENING_BRACE.finditer(source, pragma.end())
        *_, opening = itertools.islice(braces, int(pragma[1] or 1))
        closing = f"\n{opening[1]}}}"
        start, end = opening.start(), source.index(closing, opening.end()) + len(closing)
        source = f"{source[:start]}try\n{source[start:end]} {_CATCH}{source[end:]}"
    return f"{_DECLARATION}\n{source}"
