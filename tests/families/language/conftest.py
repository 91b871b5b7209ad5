from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The name of a tiny model of some kind."""
    from language_models import save

    return cache(lambda kind="gpt2", merges_words=False: save(tmp_path_factory.mktemp(kind), kind, merges_words))
