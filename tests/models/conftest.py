import pytest

from tests.models.tiny import tiny_model


@pytest.fixture(scope="package")
def model():
    return tiny_model()


@pytest.fixture(scope="package")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    model.save_pretrained(path)
    return path
