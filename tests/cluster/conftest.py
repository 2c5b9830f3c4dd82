import pytest

from tests.online.runs import save_model

pytest.importorskip("sqlalchemy")


@pytest.fixture(scope="session")
def policy_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("policy"))
