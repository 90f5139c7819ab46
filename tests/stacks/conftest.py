import pytest

import stacks


@pytest.fixture
def backend_under_test(request):
    """Set by `stacks.parametrize_tested_backend`."""
    with stacks.set_tested_backend(request.param):
        yield
