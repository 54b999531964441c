"""Ranks that fail, hang or are orphaned."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import psutil
import pytest
import torch

from qwlab import EngineError
from qwlab.worker.ranks import group as ranks
from qwlab.worker.ranks import processes as rank_processes
from qwlab.worker.ranks.processes import Processes
from tests.server.helpers import TEXT, ask, send, until
from tests.support.engines import GREEDY, ids, loop_of, open_engine, run_exact
from tests.support.paths import ROOT
from tests.worker.ranks import inside

CPUS = [torch.device("cpu")] * 2


def gone(processes, seconds):
    """An orphan that has ended stays a zombie where nobody adopts it."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + seconds
    while not all(map(ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(ended, processes))


def test_a_killed_rank_is_an_error_and_leaves_another_engine_running(start, hybrid):
    other, environment = start(hybrid), dict(os.environ)
    with open_engine(hybrid, tensor_parallel_size=2, overlap=True) as engine:
        processes = loop_of(engine).worker.processes
        children = [psutil.Process(child.pid) for child in processes.children]
        streams = [each.generate(each.create_sequence(ids(9)), 1000, **GREEDY) for each in (engine, other)]
        assert all(next(streams[0]) == next(streams[1]) for _ in range(4))
        streams[1].close()

        children[1].kill()
        killed = time.monotonic()
        with pytest.raises(EngineError, match="Rank 1 was ended by signal 9"):
            list(streams[0])
        assert time.monotonic() - killed < 10
        assert gone(children, 0) and not processes.folder.exists()
        with pytest.raises(EngineError, match=r"close\(\) and initialize\(\)"):
            engine.complete(ids(3))
    run_exact(other, ids(5))
    assert dict(os.environ) == environment and not torch.distributed.is_initialized()


def test_ranks_listen_on_loopback_only(running):
    sockets = [each for child in running(2).children for each in psutil.Process(child.pid).net_connections()]
    assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})


def test_a_rank_that_raises_stops_all_and_shows_its_traceback():
    processes = Processes(2, os.environ)
    with pytest.raises(EngineError, match=r"(?s)Rank 1 failed.*divide_by_rank.*ZeroDivisionError"):
        processes.call(inside.divide_by_rank)
    assert all(child.returncode is not None for child in processes.children)


def test_a_collective_that_fails_says_what_to_try(monkeypatch):
    monkeypatch.setitem(ranks.LOOPBACK_ONLY, "GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(EngineError, match=r"(?s)cannot exchange data over gloo.*TENSOR_PARALLEL_SIZE=1.*absent0"):
        ranks.connect(CPUS, "gloo")


def test_ranks_that_hang_in_a_capture_are_replaced_by_ranks_without_graphs(monkeypatch, caplog):
    monkeypatch.setattr(ranks, "Nccl", inside.HangsInCapture)
    monkeypatch.setattr(ranks, "CAPTURE_TIMEOUT_S", 0.5)
    before = set(psutil.Process().children())
    processes, graphs = ranks.connect(CPUS, "nccl")
    assert not graphs and "Running without graphs" in caplog.text and "did not answer" in caplog.text
    assert {child.pid for child in set(psutil.Process().children()) - before} == {c.pid for c in processes.children}
    assert torch.equal(*processes.call(inside.add_up, 10))
    processes.stop()


def test_ranks_that_hang_are_tried_once_more_without_peer_to_peer_and_always_over_sockets(monkeypatch, caplog):
    monkeypatch.setattr(ranks, "Nccl", inside.HangsWithPeerToPeer)
    monkeypatch.setattr(ranks, "JOIN_TIMEOUT_S", 8)
    monkeypatch.setenv("NCCL_NET", "IB")
    processes, graphs = ranks.connect(CPUS, "nccl")
    environment = processes.call(inside.environment)[0]
    processes.stop()
    assert [environment[f"NCCL_{name}"] for name in ("NET", "NET_PLUGIN", "P2P_DISABLE")] == ["Socket", "none", "1"]
    assert graphs and caplog.text.count("without peer-to-peer") == 1


def test_what_a_killed_rank_wrote_from_c_is_in_the_error(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with pytest.raises(EngineError, match=r"(?s)signal 9.*the last words"):
        ranks.connect(CPUS[:1], "gloo")[0].call(inside.print_from_c_and_die)


def test_a_notebook_loads_is_interrupted_goes_on_and_is_killed(hybrid, tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    (tmp_path / ".env").write_text(f"MODEL_PATH={hybrid}\nDEVICE=cpu\nTENSOR_PARALLEL_SIZE=2\n")
    monkeypatch.delenv("MODEL_PATH", raising=False)
    kernel, client = manager.start_new_kernel(cwd=str(tmp_path))

    def run(code, on_print=lambda: None):
        printed = []

        def hear(message):
            if message["content"].get("name") == "stdout":
                printed.append(message["content"]["text"])
                on_print()

        return client.execute_interactive(code, output_hook=hear, timeout=120)["content"].get("ename"), "".join(printed)

    question = f"engine.complete({ids(40)}, max_new_tokens=5, temperature=0, ignore_eos=True, logprobs=0)"
    endless = "for i, _ in enumerate(engine.stream([1], max_new_tokens=2000, ignore_eos=True)): i or print(flush=True)"
    try:
        assert run("from qwlab import *\nengine = InferenceEngine(Config())\nengine.initialize()")[0] is None
        parent = psutil.Process(int(run("import os; print(os.getpid())")[1]))
        children = parent.children()
        assert len(children) == 2
        assert run(endless, kernel.interrupt_kernel)[0] == "KeyboardInterrupt"
        error, printed = run(f"print(*{question}.logprobs)")
        with open_engine(hybrid) as alone:
            wanted = run_exact(alone, ids(40), 5).logprobs
        assert error is None and list(map(float, printed.split())) == pytest.approx(wanted, abs=1e-4)

        folder = children[0].cmdline()[-1]
        client.execute(endless)
        while client.get_iopub_msg(timeout=60)["msg_type"] != "stream":
            pass
        parent.send_signal(signal.SIGKILL)
        assert gone(children, 10) and not os.path.exists(folder)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_second_ctrl_c_ends_the_wait_for_a_suspended_rank_and_names_it(hybrid, monkeypatch):
    monkeypatch.setattr(rank_processes, "ABANDON_S", 0.2)
    with open_engine(hybrid, tensor_parallel_size=2) as engine:
        children = [psutil.Process(child.pid) for child in loop_of(engine).worker.processes.children]
        children[1].suspend()
        until(lambda: engine.status().state == "stalled")
        for delay in (0.5, 1.0):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            engine.complete(ids(9), max_new_tokens=5)
        assert gone(children, 10) and engine.status().state == "failed"
        assert "Rank 1 is suspended" in engine.status().problem


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_server_tells_of_a_lost_rank_and_exits_with_an_error(hybrid, tmp_path, fate):
    (tmp_path / ".env").write_text(f"MODEL_PATH={hybrid}\nDEVICE=cpu\nTENSOR_PARALLEL_SIZE=2\n")
    command = [sys.executable, "-m", "qwlab", "serve", "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with psutil.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            children = server.children()
            rank = next(child for child in children if child.cmdline()[-4] == "1")
            rank.send_signal(fate)
            if fate == signal.SIGSTOP:
                with closing(send(port, TEXT, {"prompt": "a", "max_tokens": 5})):
                    until(lambda: ask(port, "/health").status == 503)
                    assert "Rank 1 is suspended" in ask(port, "/health").text
                    server.terminate()
                    assert any("Signal again" in line for line in server.stderr)
                    server.terminate()
                    server.wait(60)
            assert server.wait(60) == 1 and "Rank 1" in server.stderr.read()
            assert gone(children, 10)
        finally:
            with suppress(psutil.NoSuchProcess):
                server.kill()
