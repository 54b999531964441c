import pytest

pytest.register_assert_rewrite("tests.probes.hooks")

from tests.engine.conftest import overlap, start, tiny  # noqa: E402, F401
