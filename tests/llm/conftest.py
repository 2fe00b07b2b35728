import pytest

from tests.support.chat_models import saved_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return saved_model(tmp_path_factory.getbasetemp())
