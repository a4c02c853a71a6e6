import numpy
import pytest

from tests.support.forked_ranks import ForkedRanks, ForkServer


@pytest.fixture(scope="module")
def ranks():
    """Gives ranks by their number, and what they have imported. One rank is a plain process."""
    server, made = ForkServer(), {}

    def get(size, *imports, is_new=False):
        key = object() if is_new else (size, imports)
        return made.setdefault(key, ForkedRanks(server, size, imports))

    yield get
    for each in made.values():
        each.close()
    server.close()


@pytest.fixture
def same_as_one_process(ranks):
    """Checks that every rank gets one process's result from a function. Returns rank 0's reports."""

    def check(size, function, *args, tolerance=1e-8, imports=()):
        [(expected, _)], results = (ranks(each, *imports).run(function, *args) for each in (1, size))
        for rank, (found, _) in enumerate(results):
            compare(found, expected, tolerance, f"rank {rank}: result")
        return results[0][1]

    return check


def compare(found, expected, tolerance, where):
    if isinstance(expected, (dict, list)):
        assert len(found) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            compare(found[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, (float, numpy.ndarray)):
        numpy.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=where, strict=True)
    else:
        assert found == expected, where
