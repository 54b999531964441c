"""A real server on loopback, over a worker whose replies the test writes."""

import http.client
import json
import time
from collections import deque

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from qwlab.lab.tiny import TURN_END
from tests.support.engines import loop_of, open_engine
from tests.support.fake import FakeWorker

VOCAB = 2048
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }}\n{% endfor %}"
    "Call as <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call><|im_end|>\n"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}[{{ call.function | tojson }}]{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def call(name, **arguments):
    """A tool call as Qwen3.5 writes it."""
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters | {"required": list(types)}}}


class Scripted(FakeWorker):
    """Each sequence says the next of `replies`, or with none left goes on as the fake worker does."""

    def __init__(self, spec, plan):
        super().__init__(spec, plan)
        self.replies, self.prompts, self.prompt_ids, self.scripts = deque(), [], [], {}
        self.before_step = lambda step: None

    def say(self, *replies):
        for reply in replies:
            self.replies.append([*(self.tokenizer.encode(reply) if isinstance(reply, str) else reply), TURN_END])

    def submit(self, step, eager=None):
        self.before_step(step)
        return super().submit(step, eager)

    def _run(self, row):
        if row.seating:
            run = next(run for run in self.loop.scheduler.running if run.seat == row.seat)
            self.prompt_ids.append(run.sequence.tokens[: run.start])
            self.prompts.append(self.tokenizer.decode(self.prompt_ids[-1]))
            self.scripts[row.seat] = dict(enumerate(self.replies.popleft() if self.replies else (), run.start))
        self.script = self.scripts[row.seat]
        return super()._run(row)


def open_scripted(folder, worker=Scripted, **settings):
    engine = open_engine(folder, overlap=True, worker=worker, **{"max_num_seqs": 8} | settings)
    worker = loop_of(engine).worker
    worker.loop, worker.tokenizer = loop_of(engine), engine.tokenizer
    return engine, worker


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def client_of(base_url, api_key="none"):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, timeout=120)


def anthropic_of(url, api_key="none"):
    return anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, timeout=120)


def send(port, path, body=None, headers=None, method=None):
    """A connection whose answer has not been read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | (headers or {})
    headers = {name: value for name, value in headers.items() if value is not None}
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def read(connection):
    """The response, with its `text`."""
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def ask(port, *request, **more):
    return read(send(port, *request, **more))


def refusal(response):
    """The status and the message of an error, which must have OpenAI's shape."""
    error = json.loads(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status, error["message"]


def events(text):
    *lines, last, nothing = text.split("\n\n")
    assert (last, nothing) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def named_events(text):
    """Of the Responses and Messages APIs, whose events each have a name that is also their type."""
    pairs = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in found]
    return found


def metric(port, name, **labels):
    families = text_string_to_metric_families(ask(port, "/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == f"qwlab_{name}" and labels.items() <= each.labels.items())
