"""AutoRound: its own settings, over GPTQ's or AWQ's tensors."""

import re
from dataclasses import replace

from qwlab.loader.fields import Fields
from qwlab.loader.formats.awq import AwqScheme
from qwlab.loader.formats.gptq import GptqScheme, Rule, plain_rules, with_sizes
from qwlab.loader.sources import name_pattern


def read_auto_round(fields: Fields) -> GptqScheme:
    fields.choice("data_type", ("int", "int_sym", "int_asym"))
    for key in ("rotation_config", "hadamard_config"):
        fields.require(not fields.values.get(key), key, "qwlab does not run weights that were rotated")
    key = "packing_format" if fields.has("packing_format") else "backend"
    packing = fields.get(key, str, "auto_round:auto_gptq")
    known = re.fullmatch(r"auto|auto_round|(auto_round:)?((auto_)?(gptq|awq)|gptqmodel|exllamav2)(:\w+)?", packing)
    fields.require(bool(known), key, "qwlab reads only AutoRound's GPTQ and AWQ packings")
    less_one = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
    base = with_sizes((AwqScheme if "awq" in packing else GptqScheme)(0, 128, v2=not less_one), fields)

    rules: list[Rule] = [*plain_rules(fields)]
    extra = fields.section("extra_config")
    for name in extra.values:
        own = extra.section(name)
        if plain := own.get("bits", int, base.bits) >= 16:
            settings = None
        else:
            own.choice("data_type", ("int", "int_sym", "int_asym"))
            settings = with_sizes(base, own)
        if plain or settings != base:  # some files list every expert
            is_name = re.fullmatch(r"[\w.]+", name)
            rules.append((name_pattern(name) if is_name else extra.pattern(f".*(?:{name})"), settings))
    blocks = fields.values.get("block_name_to_quantize") or "layers"
    if "mtp" not in str(blocks):
        rules.append((name_pattern("mtp"), None))
    rules.append((name_pattern("mtp.fc"), None))
    return replace(base, rules=tuple(rules), lm_head=any("lm_head" in name for name in extra.values))
