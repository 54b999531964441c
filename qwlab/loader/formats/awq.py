"""AWQ: as GPTQ, but with the codes packed along the outputs, which are shuffled within each word."""

from dataclasses import dataclass

from torch import Tensor

from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.formats.gptq import GptqMatrix, GptqScheme, plain_rules, unpack, with_sizes
from qwlab.loader.sources import Source


@dataclass(frozen=True)
class AwqScheme(GptqScheme):
    def take_codes(self, tensors: Unclaimed, module: str, shape: Shape) -> tuple[TensorInfo, int]:
        return tensors.take(f"{module}.qweight", (shape[1], -(-shape[0] // 8)), ("I32",)), 4

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        found = super().claim(tensors, module, shape)
        return found and AwqMatrix(**vars(found))


class AwqMatrix(GptqMatrix):
    def codes(self, stored: dict[str, Tensor], rows: range, columns: range) -> Tensor:
        first, end = rows.start // 8, -(-rows.stop // 8)
        codes = _in_order(stored["qweight"][..., columns.start : columns.stop, first:end])
        return codes[..., rows.start - 8 * first : rows.stop - 8 * first].mT.contiguous()

    def zeros(self, stored: dict[str, Tensor]) -> Tensor:
        return _in_order(stored["qzeros"])


def _in_order(words: Tensor) -> Tensor:
    """A word has its four even outputs, then its four odd ones."""
    return unpack(words, 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def read_awq(fields: Fields) -> AwqScheme:
    """AutoAWQ's own file has other names for the sizes. The zero points are read whatever `zero_point` says."""
    older = {"bits": fields.values.get("w_bit"), "group_size": fields.values.get("q_group_size")}
    fields = Fields(older | fields.values, fields.where)
    fields.choice("format" if fields.has("format") and not fields.has("version") else "version", ("gemm",))
    fields.require(fields.get("bits", int) == 4, "bits", "qwlab reads only 4-bit AWQ")
    scheme = AwqScheme(4, 128, sym=False, rules=plain_rules(fields))
    return with_sizes(scheme, Fields({"group_size": fields.values["group_size"]}, fields.where))
