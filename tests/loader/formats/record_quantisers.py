"""Writes tests/fixtures/quantisers with the real quantisers. That folder's README says which to install.

python -m tests.loader.formats.record_quantisers [NAME ...]
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from qwlab.lab.tiny import make_tiny, read_tensors, reference_model, write_tensors, write_tokenizer
from tests.support.paths import FIXTURES

FOLDER = FIXTURES / "quantisers"
TOKENS = [(7 * index * index + 3 * index) % 61 for index in range(24)]
SMALL = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "eos_token_id": 63}
HYBRID = SMALL | {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_value_heads": 2}
MODELS = {
    "qwen3": SMALL | {"num_hidden_layers": 1, "intermediate_size": 128},
    "qwen3_5": HYBRID | {"intermediate_size": 128},
    "qwen3_5_moe": HYBRID | {"num_experts": 3, "shared_expert_intermediate_size": 64},
}
PLAIN = ["lm_head", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]


def probe(inputs):
    """A matrix times this stands for the matrix."""
    return torch.arange(1, inputs + 1, dtype=torch.float64).sin()


def samples():
    return torch.randint(64, (8, 1, 32), generator=torch.Generator().manual_seed(0))


def load(source):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(source)


def auto_round(source, target, format, **options):
    from auto_round import AutoRound

    rounder = AutoRound(*load(source), nsamples=8, seqlen=32, dataset=list(samples()), **{"iters": 2} | options)
    _, folders = rounder.quantize_and_save(str(target), format=format)
    return Path(folders[0] if isinstance(folders, list) else folders)


def auto_awq(source, target):
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(load(source)[1], settings, calib_data=samples()[:, 0].tolist(), max_calib_seq_len=32)
    model.save_quantized(str(target))
    return target


def llm_compressor(source, target, groups, gptq=None):
    """`groups` has (preset, targets, changes to the weights' settings)."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    schemes = {}
    for index, (preset, targets, changes) in enumerate(groups):
        schemes[f"group_{index}"] = scheme = preset_name_to_scheme(preset, targets)
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    settings = {"config_groups": schemes, "ignore": [f"re:.*{name}$" for name in PLAIN]}
    recipe = QuantizationModifier(**settings) if gptq is None else GPTQModifier(**settings, **gptq)
    model, tokenizer = load(source)
    ids = samples()[:, 0]
    data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, num_calibration_samples=8)
    model.save_pretrained(target, save_compressed=True)
    return target


def modelopt(source, target, mixed):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, settings = load(source)[0], copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    if mixed:
        for name in ("self_attn.*_proj", "in_proj_qkv", "in_proj_z", "out_proj"):
            for kind in ("weight", "input"):
                entry = {"quantizer_name": f"*{name}.{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
                settings["quant_cfg"].append(entry)
    mtq.quantize(model, settings, lambda model: [model(ids) for ids in samples()])
    export_hf_checkpoint(model, export_dir=target)
    return target


def rounded(format="auto_round", **options):
    return partial(auto_round, format=format, scheme="W4A16", group_size=32, **options)


def compressed(*groups, **options):
    return partial(llm_compressor, groups=groups, **options)


CASES = {
    # Its tuning fails on this family, so it rounds to nearest.
    "auto_round": ("qwen3_5_moe", rounded(iters=0, disable_opt_rtn=True, layer_config={"out_proj": {"bits": 8}})),
    "auto_round_asymmetric": ("qwen3", rounded(sym=False)),
    "auto_round_plain_packing": ("qwen3", rounded("auto_round:gptqmodel", sym=False)),
    "awq": ("qwen3", auto_awq),
    "compressed_int4": (
        "qwen3_5_moe",
        compressed(
            ("W4A16_ASYM", ["re:.*expert.*_proj$"], {"group_size": 32}),
            ("W8A16", [r"re:.*attn\..*"], {"strategy": "channel", "group_size": None}),
        ),
    ),
    "compressed_int4_gptq": ("qwen3", compressed(("W4A16", ["Linear"], {"group_size": 32}), gptq={})),
    "compressed_int8": ("qwen3", compressed(("W8A8", ["Linear"], {}))),
    "compressed_fp8": (
        "qwen3_5",
        compressed(
            ("FP8_BLOCK", [r"re:.*mlp\..*"], {"block_structure": [32, 32]}),
            ("FP8_DYNAMIC", [r"re:.*self_attn\..*_proj$"], {}),
            ("FP8", [r"re:.*linear_attn\..*"], {}),
        ),
    ),
    "compressed_nvfp4": ("qwen3_5", compressed(("NVFP4", ["Linear"], {}))),
    "modelopt_nvfp4": ("qwen3", partial(modelopt, mixed=False)),
    "modelopt_mixed": ("qwen3_5_moe", partial(modelopt, mixed=True)),
}


def dequantise(parts, settings, inputs):
    """One module's weight in fp32, by the functions of the library whose format it is."""
    method = settings["quant_method"]
    if "qweight" in parts and len(parts["qweight"]) == inputs:
        from awq.utils.packing_utils import dequantize_gemm

        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T
    if method == "auto-round":
        from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing as find

        bits, outputs = 32 * len(parts["qweight"]) // inputs, parts["scales"].shape[1]
        layer = find(settings["packing_format"], bits, 32, settings["sym"])(bits, 32, inputs, outputs, False)
        layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        if "g_idx" in parts:  # in order; with one, its forward works only for square matrices
            del layer.g_idx
        return layer(torch.eye(inputs)).T
    if method == "modelopt":
        from modelopt.torch.export.quant_utils import from_quantized_weight
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        if "weight_scale_2" not in parts:
            return from_quantized_weight(parts["weight"], parts["weight_scale"], "fp8", torch.float32)
        packed = NVFP4QTensor((len(parts["weight"]), inputs), torch.float32, parts["weight"])
        return packed.dequantize(
            scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )

    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme, scale = QuantizationScheme(**settings["group"]), parts["weight_scale"].float()
    if "weight_global_scale" in parts:  # its compressor would round to bf16
        values = unpack_fp4_from_uint8(parts["weight_packed"], len(scale), inputs, torch.float32)
        return dequantize(values, scale, args=scheme.weights, global_scale=parts["weight_global_scale"])
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(parts | {"weight_scale": scale}, scheme)["weight"]


def record(name, scratch):
    from compressed_tensors.utils.match import match_name

    family, write = CASES[name]
    source = make_tiny(scratch / "plain", family, tokenizer=False, **MODELS[family])
    write_tokenizer(source)
    torch.manual_seed(0)
    written, folder = write(source, scratch / "written"), FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in [*written.glob("*.safetensors*"), *written.glob("config.json"), *written.glob("*quant*.json")]:
        shutil.copyfile(path, folder / path.name)

    settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    modules, plain, expected = {}, {}, {}
    for key, tensor in read_tensors(folder).items():
        module, _, part = key.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    for module, parts in modules.items():
        if not {"qweight", "weight_scale"} & parts.keys():
            plain |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            continue
        inputs = MODELS[family].get("intermediate_size", 64) if module.endswith("down_proj") else 64
        for group in settings.get("config_groups", {}).values():
            if any(target == "Linear" or match_name(module, target) for target in group["targets"]):
                settings["group"] = group
        plain[f"{module}.weight"] = weight = dequantise(parts, settings, inputs)
        assert weight.dtype == torch.float32
        expected[module] = weight.double() @ probe(inputs)
    original = reference_model(source)(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    write_tensors(source, plain)
    expected["logprobs"] = reference_model(source)(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    save_file(expected, FOLDER / f"{name}.safetensors")
    print(
        f"{name}: {len(expected) - 1} modules, {(expected['logprobs'] - original).abs().mean():.3f} from the original"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch))
