import errno
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from qwlab import Config, ConfigError, InferenceEngine, cli
from qwlab.lab import bench, peers
from qwlab.lab.bench import Benchmark, Case, parse_case, run_bench, workloads
from qwlab.lab.plots import plot_bench
from qwlab.lab.tiny import make_tiny
from tests.support.engines import MINIATURE
from tests.support.fake import IdleWorker
from tests.support.paths import DATA


def config(**settings):
    return Config(model_path=str(MINIATURE), device="cpu", env_file=False, **settings)


def test_cases_as_people_type_them():
    assert parse_case(" 1 X 200,000 + 128 s") == Case("1x200000+128s", 1, 200_000, 128, True)
    for text in ("", "1x8", "0x8+4", "1x8+1", "1x8+4t"):
        with pytest.raises(ConfigError, match="is not a case"):
            parse_case(text)


def test_a_run_is_saved_and_read_back(tmp_path):
    result = run_bench(config(), cases=["1x8+4", "3x8+4s"], repeats=2, output=tmp_path / "bench.json")
    assert Benchmark.load(tmp_path / "bench.json") == result
    alone, three = result.rows
    assert len(alone["runs"]) == 2 and alone["first_token_ms"] > 0 and alone["decode_tokens_per_s"] > 0
    assert alone["experts_a_layer"] == 2 < three["experts_a_layer"] <= 6
    assert result.conditions.speculation == "off" and "tokens_a_round" not in alone


def test_two_ranks_are_timed_and_count_the_experts_that_one_does():
    one, two = (run_bench(config(tensor_parallel_size=n), cases=["6x8+4"], repeats=1) for n in (1, 2))
    assert "2 ranks" in two.conditions.machine and two.rows[0]["decode_tokens_per_s"] > 0
    assert two.rows[0]["experts_a_layer"] == one.rows[0]["experts_a_layer"] > 2


def test_a_failed_save_keeps_the_old_file_and_a_link_stays_a_link(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "latest.json").symlink_to("run.json")
    old = Benchmark.load(DATA / "benchmarks" / "serving.json")
    old.save("~/latest.json")
    (tmp_path / "run.json.partial").mkdir()
    with pytest.raises(ConfigError, match="Cannot write"):
        replace(old, rows=[]).save("~/latest.json")
    assert (tmp_path / "latest.json").is_symlink() and Benchmark.load("~/run.json") == old


def run_command(output):
    cases = ["1x8+4", "2x8+4", "--repeats", "1", "--output", str(output)]
    return cli.main(["bench", *cases, "--model", str(MINIATURE), "--device", "cpu"])


def test_a_finished_case_is_shown_and_saved_though_the_next_is_interrupted(tmp_path, monkeypatch, capsys):
    def time_case(engine, case, repeats, real=bench.time_case):
        if case.sequences == 2:
            raise KeyboardInterrupt
        return real(engine, case, repeats)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "time_case", time_case)
    assert run_command("bench.json") == 130
    (row,) = Benchmark.load("bench.json").rows
    assert f"case 1x8+4, first_token_ms {row['first_token_ms']}" in capsys.readouterr().err


def test_a_full_disk_loses_neither_the_results_nor_the_old_file(tmp_path, monkeypatch, capsys):
    def write_text(path, text):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    Path("bench.json").write_text("old")
    monkeypatch.setattr(Path, "write_text", write_text)
    assert run_command("bench.json") == 1
    out, err = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines()[-2:]] == ["1x8+4", "2x8+4"]
    assert err.splitlines()[-1] == "qwlab: Cannot write bench.json: No space left on device."
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"bench.json": "old"}

    with pytest.raises(ConfigError, match="No space") as caught:
        run_bench(config(), cases=["1x8+4"], repeats=1, output="bench.json")
    assert [row["case"] for row in caught.value.result.rows] == ["1x8+4"]


def test_speculation_is_timed_by_the_round():
    (row,) = run_bench(config(speculation="mtp"), cases=["1x8+20"], repeats=1).rows
    assert 1 <= row["tokens_a_round"] <= 4
    assert row["round_ms"] == pytest.approx(1000 * row["tokens_a_round"] / row["decode_tokens_per_s"], rel=0.02)


def test_an_engine_that_backs_off_reports_no_time_for_a_round():
    with InferenceEngine(config(speculation="mtp")) as engine:
        row = bench.time_case(engine, parse_case("1x8+20"), 1)
        assert any(step.drafts for step in engine.trace.steps)
    assert row["decode_tokens_per_s"] > 0 and not {"round_ms", "tokens_a_round"} & row.keys()


def test_transformers_is_timed_on_the_same_case(tmp_path, monkeypatch):
    folder, output = make_tiny(tmp_path / "model", "llama"), tmp_path / "peer.json"
    monkeypatch.setattr(sys, "argv", ["peers", "transformers", str(folder), str(output), "2x8+5", "--repeats", "2"])
    peers.main()
    rows = Benchmark.load(output).rows
    assert [row["engine"] for row in rows] == ["qwlab", "transformers"]
    assert all(row["case"] == "2x8+5" and len(row["runs"]) == 2 and row["decode_tokens_per_s"] > 0 for row in rows)


def test_files_that_cannot_be_read_or_written(tmp_path):
    for text, message in (("[1", "cannot be read as a Benchmark"), (json.dumps({"version": 3}), "later qwlab")):
        (tmp_path / "bench.json").write_text(text)
        with pytest.raises(ConfigError, match=message):
            Benchmark.load(tmp_path / "bench.json")
    with pytest.raises(ConfigError, match="folder that exists"):
        run_bench(config(), output=tmp_path / "absent" / "bench.json")


def test_the_published_results_open():
    results = [Benchmark.load(path) for path in (DATA / "benchmarks").glob("*.json")]
    assert results and all(len(result.to_frame()) == len(result.rows) for result in results)
    assert {result.conditions.machine for result in results} == {"NVIDIA H100 80GB HBM3", "AMD EPYC CPU (2 threads)"}


def test_workloads_as_people_type_them():
    assert workloads.parse_workload(" Clients: 16 X 1,000 ")[::2] == ("clients:16x1000", [16, 1000])
    assert all(map(workloads.parse_workload, workloads.USUAL))
    for text in ("book:", "books:5", "clients:4", "busy:0", "streams:1x8"):
        with pytest.raises(ConfigError, match=r"is not a workload.*clients:COUNTxREQUESTS"):
            run_bench(config(), cases=[text])


def test_every_workload_runs_what_it_says_and_can_be_drawn(start):
    engine, rows = start(MINIATURE, worker=IdleWorker, prefix_cache=False), {}
    work = {"streams:3x20+5": (60, 15), "score:4x9": (36, 0), "book:700": (1700, 1642), "busy:6": (100, 6)}
    for name in (*work, "clients:2x4", "offline:4"):
        rows[name] = bench.time_workload(engine, workloads.parse_workload(name), 1)
        done = tuple(
            sum(getattr(step, part) for step in engine.trace.steps) for part in ("prompt_tokens", "new_tokens")
        )
        assert done == work.setdefault(name.replace("offline:", "clients:2x"), done)
        assert max(step.rows for step in engine.trace.steps) <= 2 or name != "clients:2x4"
    assert (
        rows["clients:2x4"]["tokens_per_s"] > 0
        and rows["busy:6"]["tokens_per_s"] > 0
        and "cell_keeps" in rows["busy:6"]
    )
    result = replace(Benchmark.begin(engine, 1, 0), rows=list(rows.values()))
    assert len(plot_bench(result).patches) == 6 and "gap_p99_ms" in repr(result)


@pytest.mark.parametrize(
    ("file", "rate", "first"),
    [
        ("smollm2-cpu.json", "decode_tokens_per_s", "1x128+64, qwlab"),
        ("serving.json", "served_tokens_per_s", "1x128+512"),
    ],
)
def test_every_row_has_a_bar_of_its_own(file, rate, first):
    result = Benchmark.load(DATA / "benchmarks" / file)
    ax = plot_bench(result)
    bars = {round(bar.get_center()[1]): bar.get_width() for bar in ax.patches}
    assert [bars[place] for place in sorted(bars, reverse=True)] == [row[rate] for row in result.rows]
    assert ax.get_yticklabels()[-1].get_text() == first
