import logging
import shutil
from types import SimpleNamespace

import pytest

from qwlab.lab.tiny import make_tiny
from qwlab.textfile import warn_once
from tests.server.helpers import TEMPLATE, VOCAB, anthropic_of, client_of, open_scripted, until
from tests.support.agents import make_agentic, templates
from tests.support.engines import HYBRID, assert_idle


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("served"), HYBRID, vocab_size=VOCAB, max_position_embeddings=2**18)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def serve(folder, caplog):
    """Starts servers, and ends by checking that nothing leaked and that no error was logged."""
    started = []
    warn_once.cache_clear()

    def serve(model=folder, *, settings=None, **options):
        engine, worker = open_scripted(model, **{"max_sequence_length": 4096} | (settings or {}))
        server = engine.serve(port=0, **options)
        client = client_of(server.base_url, options.get("api_key", "none"))
        started.append(SimpleNamespace(engine=engine, worker=worker, server=server, port=server.port, client=client))
        started[-1].claude = anthropic_of(server.url, options.get("api_key", "none"))
        return started[-1]

    yield serve
    for each in started:
        each.client.close()
        each.claude.close()
        each.server.close()
        if each.engine.status().state == "ready":
            until(lambda each=each: not each.engine.status().running)  # an abort waits for the step under way
            assert_idle(each.engine)
        each.engine.close()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def served(serve):
    return serve()


@pytest.fixture(params=["strict", "Qwen3.5"])
def agentic(serve, own_folder, request):
    return serve(make_agentic(own_folder, templates(request)))
