"""Time the chat widget, the server, Stop and Ctrl-C while this process runs plain Python.

python data/benchmarks/busy_cell.py MODEL [NEW_TOKENS]
"""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from qwlab import Config, InferenceEngine
from qwlab.lab import widgets

CLIENT = """
import sys, time, urllib.request
request = urllib.request.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
times = [time.perf_counter() for line in urllib.request.urlopen(request) if line.startswith(b"data:")]
print(times[-1] - times[0])
"""


def work_until(done):
    started = time.perf_counter()
    while not done():
        [n * n for n in range(1000)]
    return time.perf_counter() - started


def measure(engine, new):
    # Most ids of a random checkpoint spell nothing, which would leave nothing to send.
    letters = dict.fromkeys(engine.tokenizer.encode(" abcdefghijklmnopqrstuvwxyz", add_special_tokens=False), 100)
    options = {"temperature": 0, "ignore_eos": True, "logit_bias": letters}

    chat = widgets.Chat(engine, max_new_tokens=new, **options).ask("Hello")
    work_until(chat._idle.is_set)
    figures = {"widget_tokens_per_s": chat.replies[-1].timings.tokens_per_s}
    chat.ask("Again")
    work_until(lambda: engine.trace.steps[-1].context > 1.25 * new + 40 or chat._idle.is_set())
    pressed = time.perf_counter()
    chat.stop()
    work_until(chat._idle.is_set)
    figures["stop_s"] = time.perf_counter() - pressed
    assert chat.replies[-1].finish_reason == "abort"
    chat.close()

    with engine.serve(port=0) as server:
        body = json.dumps({"prompt": "Hello", "max_tokens": new, "stream": True, **options})
        command = [sys.executable, "-c", CLIENT, f"{server.base_url}/completions", body]
        client = subprocess.Popen(command, stdout=subprocess.PIPE)
        (waiter := threading.Thread(target=client.wait)).start()
        work_until(lambda: not waiter.is_alive())
        figures["server_tokens_per_s"] = (new - 1) / float(client.stdout.read())

    ended = threading.Event()
    threading.Thread(target=work_until, args=(ended.is_set,)).start()
    due = time.perf_counter() + 0.3
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with suppress(KeyboardInterrupt):
        engine.complete("Hello", max_new_tokens=2000, **options)
    figures["ctrl_c_s"] = time.perf_counter() - due
    ended.set()
    return {name: round(value, 3) for name, value in figures.items()}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with InferenceEngine(Config(model_path=sys.argv[1], speculation="off", env_file=False)) as engine:
        print(measure(engine, int(sys.argv[2]) if sys.argv[2:] else 400))
