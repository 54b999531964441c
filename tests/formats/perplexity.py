"""Print SmolLM2's size and perplexity in each format, with llama.cpp's programs on the PATH.

python -m tests.formats.perplexity [TEXT_FILE]
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import qwlab
from qwlab.loader.hub import locate
from tests.loader.formats import llama_cpp

WINDOW = 512
TOPICS = ("objects", "naming", "exceptions", "import", "calls", "comparisons")  # of Python's language reference


def row(name, text, model, **settings):
    held = qwlab.plan(qwlab.Config(model_path=str(model), dtype="bfloat16", **settings)).parts["weights"]
    with qwlab.InferenceEngine(
        qwlab.Config(model_path=str(model), device="cpu", dtype="float32", **settings)
    ) as engine:
        ours = llama_cpp.our_perplexity(engine, text, WINDOW)
    size, theirs = "", ""
    if model.is_file():
        size, theirs = f"{model.stat().st_size / 1e6:.0f}", f"{llama_cpp.perplexity(model, text, WINDOW):.3f}"
    print(f"| {name} | {size} | {held / 1e6:.0f} | {ours:.3f} | {theirs} |", flush=True)


def main(folder):
    text, source = Path(sys.argv[1] if sys.argv[1:] else folder / "text"), locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    if not sys.argv[1:]:
        text.write_text("\n".join(topics[name] for name in TOPICS), "utf-8")
    print("| Weights | File, MB | In memory, MB | Perplexity in qwlab | In llama.cpp |\n|---|---|---|---|---|")
    row("bf16", text, source)
    for quantize in ("int8", "int4"):
        row(f"`QUANTIZE={quantize}`", text, source, quantize=quantize)
    plain = llama_cpp.convert_smollm2(source, folder / "plain.gguf")
    for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
        row(kind, text, llama_cpp.quantize(plain, folder / f"{kind}.gguf", kind))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
