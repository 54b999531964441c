"""A checkpoint's `quantization_config`, for GPTQ and FP8. What would be misread is refused by name."""

import re
from dataclasses import dataclass, replace

from qwlab.errors import CheckpointError
from qwlab.fields import Fields


@dataclass(frozen=True)
class GptqSettings:
    bits: int
    group_size: int  # -1 means one group
    sym: bool = True
    desc_act: bool = False
    v2: bool = False  # zero points are stored as they are, rather than less one
    lm_head: bool = False
    # The first pattern that matches the start of a module's name gives its settings; None means plain.
    rules: tuple[tuple[re.Pattern[str], "GptqSettings | None"], ...] = ()

    def of(self, module: str) -> "GptqSettings | None":
        for pattern, settings in self.rules:
            if pattern.match(module):
                return settings
        return self


def read_fp8_block(fields: Fields) -> tuple[int, int]:
    block = fields.get("weight_block_size", list, [])
    sound = len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    fields.require(sound, "weight_block_size", "qwlab reads only FP8 with a scale for each block, such as [128, 128]")
    dynamic = fields.get("activation_scheme", str, "dynamic") == "dynamic"
    fields.require(dynamic, "activation_scheme", "qwlab does not quantise activations, so it reads only dynamic")
    return block[0], block[1]


def read_gptq(fields: Fields) -> GptqSettings:
    method = fields.get("quant_method", str, "gptq").lower()
    fields.require(method == "gptq", "quant_method", "qwlab reads only gptq and fp8")
    key = "checkpoint_format" if fields.has("checkpoint_format") else "format"
    layout = fields.get(key, str, "gptq").lower()
    fields.require(layout in ("gptq", "gptq_v2"), key, "qwlab reads only gptq and gptq_v2")
    fields.require(not fields.values.get("is_marlin_format"), "is_marlin_format", "qwlab reads only GPTQ's own packing")
    defaults = GptqSettings(0, 128, v2=layout == "gptq_v2", lm_head=fields.get("lm_head", bool, False))
    base = _override(defaults, fields)

    rules: list[tuple[re.Pattern[str], GptqSettings | None]] = []
    for name in fields.get("modules_to_not_convert", list, []):
        rules.append((re.compile(rf"(.*\.)?{re.escape(str(name))}(\.|$)"), None))
    dynamic = fields.section("dynamic")
    for rule in dynamic.values:
        try:
            pattern = re.compile(rule[2:] if rule.startswith(("-:", "+:")) else rule)
        except re.error as error:
            raise CheckpointError(f"{dynamic.where}: {rule!r} is not a regular expression: {error}.") from error
        plain = rule.startswith("-:") or dynamic.section(rule).get("bits", int, base.bits) >= 16
        rules.append((pattern, None if plain else _override(base, dynamic.section(rule))))
    return replace(base, rules=tuple(rules))


def _override(base: GptqSettings, fields: Fields) -> GptqSettings:
    bits, group = fields.get("bits", int, base.bits or None), fields.get("group_size", int, base.group_size)
    fields.require(bits in (4, 8), "bits", "qwlab reads only 4- and 8-bit GPTQ")
    fields.require(group == -1 or (group > 0 and group % 32 == 0), "group_size", "it must be -1 or a multiple of 32")
    sym, desc_act = fields.get("sym", bool, base.sym), fields.get("desc_act", bool, base.desc_act)
    return replace(base, bits=bits, group_size=group, sym=sym, desc_act=desc_act)
