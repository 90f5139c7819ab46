import pytest

from ptx_worker import start_worker


@pytest.fixture(scope="session")
def call_in_worker():
    with start_worker() as call:
        yield call
