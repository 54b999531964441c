"""Time what each feature costs one sequence, on a model with an MTP head. Widgets need a kernel, so run it in a cell:

%run features.py MODEL OUTPUT.json
"""

import sys
import time
from tempfile import TemporaryDirectory

from qwlab import Config, InferenceEngine, Probe
from qwlab.lab import bench, widgets
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.studies import sample_text

REPEATS = 5
GREEDY, SAMPLED = bench.parse_case("1x1024+256"), bench.parse_case("1x1024+256s")


def through_generate(engine, case, name, **options):
    return bench.time_case(engine, case, REPEATS, **options) | {"case": f"{case.name}, {name}"}


def by_difference(name, reply):
    """`reply(n)` makes n tokens. A two-token reply's time is taken off, so all that a call does at its end counts."""

    def seconds(tokens):
        started = time.perf_counter()
        reply(tokens)
        return time.perf_counter() - started

    seconds(8)
    pairs = [(seconds(2), seconds(GREEDY.new)) for _ in range(REPEATS)]
    runs = [bench.figures(short, (GREEDY.new - 2) / (long - short)) for short, long in pairs]
    return bench.row_of(GREEDY, runs) | {"case": f"{GREEDY.name}, {name}"}


def probe_rows(engine):
    prompt = next(bench.prompts_for(GREEDY, 1, engine.model.spec.vocab_size))[0]
    hidden = Probe("hidden", layers=[len(engine.model.blocks) // 2], positions="reply")
    for name, probes in {"no probe": None, "routing": ["routing"], "one hidden state": [hidden]}.items():
        options = {"temperature": 0, "ignore_eos": True, "probes": probes}
        yield by_difference(f"complete(), {name}", lambda n, o=options: engine.complete(prompt, max_new_tokens=n, **o))


def widget_rows(engine):
    # Most ids of a random checkpoint spell nothing, which would leave the widget nothing to send.
    letters = dict.fromkeys(engine.tokenizer.encode(" abcdefghijklmnopqrstuvwxyz", add_special_tokens=False), 100)
    options = {"temperature": 0, "ignore_eos": True, "logit_bias": letters}
    question = sample_text(engine, GREEDY.prompt)
    messages = [{"role": "user", "content": question}]
    yield by_difference("chat(), no widget", lambda n: engine.chat(messages, max_new_tokens=n, **options))
    chat = widgets.Chat(engine, **options)
    widgets.MemoryView(engine)

    def ask(tokens):
        chat.clear()
        chat.controls = chat.controls | {"max_new_tokens": tokens}
        chat.ask(question)._idle.wait()  # `wait` would round the time up to its next look
        assert len(chat.replies[-1].tokens) == tokens <= len(chat.turns[-1]["spans"]) + 16

    yield by_difference("Chat and MemoryView", ask)
    widgets.close_all()


def all_rows(engine):
    yield through_generate(engine, GREEDY, "backing off")
    for how in ("always", "never"):
        engine.runtime.drafting = how
        for case in (GREEDY, SAMPLED):
            yield through_generate(engine, case, f"{how} drafting")
    yield from probe_rows(engine)
    yield from widget_rows(engine)
    with TemporaryDirectory() as folder:
        engine.add_adapter("random", write_random_adapter(folder, engine.folder, rank=16))
    yield through_generate(engine, GREEDY, "rank-16 adapter", adapter="random")


def main(model, output):
    config = Config(model_path=model, speculation="mtp", prefix_cache=False, max_gpu_memory_gb=48, env_file=False)
    started = time.perf_counter()
    with InferenceEngine(config) as engine:
        result = bench.Benchmark.begin(engine, REPEATS, started)
        result.collect(all_rows(engine), output)
    print(result)
    result.save(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
