import pytest

from guarantees.variants import VARIANTS


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: these share a worker, and so their launches")


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames and "trial" not in metafunc.fixturenames:
        metafunc.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)


@pytest.fixture
def account(variant, account_of):
    account = account_of(variant.uid)
    account.prefix = list(variant.prefix)
    account.environment |= variant.environment
    return account
