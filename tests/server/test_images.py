"""Each API's images, through its own client."""

import anthropic
import openai
import pytest

from tests.server.helpers import anthropic_of, client_of
from tests.support.engines import open_engine, user
from tests.support.pictures import ask, chat_exact, data_url, picture, saved

PHOTO = saved(picture(230, 150))
URL = data_url(PHOTO)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
QUESTION = {"type": "text", "text": "What is it?"}


@pytest.fixture(scope="module")
def served(seeing):
    with open_engine(seeing) as engine:
        server = engine.serve(port=0)
        with client_of(server.base_url, "none") as client, anthropic_of(server.url, "none") as claude:
            yield engine, client, claude


def test_all_three_apis_see_what_python_does(served):
    engine, client, claude = served
    wanted, greedy = chat_exact(engine, [ask(PHOTO, "What is it?")], 8), {"temperature": 0, "ignore_eos": True}
    common = {"model": "", "extra_body": greedy}
    messages = [user([{"type": "image_url", "image_url": {"url": URL}}, QUESTION])]
    chat = client.chat.completions.create(messages=messages, max_tokens=8, logprobs=True, **common)
    assert [each.logprob for each in chat.choices[0].logprobs.content] == pytest.approx(wanted.logprobs, abs=1e-4)
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What is it?"}]
    assert client.responses.create(input=[user(parts)], max_output_tokens=8, **common).output_text == wanted.text
    messages = [user([BLOCK, QUESTION])]
    assert claude.messages.create(messages=messages, max_tokens=8, **common).content[0].text == wanted.text
    assert claude.messages.count_tokens(model="", messages=messages).input_tokens == wanted.prompt_tokens


def test_later_turns_and_tools_results_have_images_too(served):
    claude = served[2]

    def count(block):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
        return claude.messages.count_tokens(model="", messages=[user("Go"), call, user([result, block])]).input_tokens

    damaged = {"type": "image", "source": BLOCK["source"] | {"data": "AAAA"}}
    assert count(BLOCK) - count(damaged) == 2 * (35 + 2 - len("[image: left out, not text]"))
    with pytest.raises(anthropic.BadRequestError, match="damaged"):
        claude.messages.create(model="", max_tokens=1, messages=[user([damaged])])


def test_results_that_arrive_out_of_order_keep_their_images(served):
    turn = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "look"}} for name in "ab"]}
    results = [
        ask(picture(width, 64)) | {"role": "tool", "tool_call_id": id_} for id_, width in (("b", 128), ("a", 64))
    ]
    images = served[0].tokenizer.apply_chat_template([user("Go"), turn, *results]).images
    assert [image.columns for image in images] == [2, 4]


def test_a_request_cannot_name_a_file_or_a_url(served, tmp_path):
    engine, client, claude = served
    (path := tmp_path / "private.png").write_bytes(PHOTO)
    parts = [
        {"type": "image_url", "image_url": {"url": url}} for url in (str(path), path.as_uri(), str(client.base_url))
    ]
    for part in (*parts, {"type": "image", "image": str(path)}, {"type": "image", "source": {"image": str(path)}}):
        with pytest.raises(openai.BadRequestError, match="fetches nothing"):
            client.chat.completions.create(model="", messages=[user([part])], max_tokens=1)
        counted = claude.messages.count_tokens(model="", messages=[user([part]), user("?")]).input_tokens
        assert counted == len(
            engine.tokenizer.apply_chat_template([user(f"[{part['type']}: left out, not text]"), user("?")])
        )
