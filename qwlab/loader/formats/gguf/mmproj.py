"""A GGUF model's vision tower, which llama.cpp keeps in an `mmproj` file of its own."""

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.formats.gguf.header import Header, decodable_types, read_header
from qwlab.loader.tower import TowerFiles, axes_of, channel_values, checked
from qwlab.spec import ModelSpec, VisionSpec

# From parts of a checkpoint's names to the file's.
_NAMES = {
    "pos_embed": "v.position_embd",
    "patch_embed.proj": "v.patch_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "blocks": "v.blk",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def tower_beside(model: Header, text: ModelSpec) -> TowerFiles:
    """Of the files that suit the model, those that bear its name come first, and then the largest."""
    architecture, folder = model.values["general.architecture"], model.paths[0].parent
    if not architecture.startswith("qwen35"):
        return TowerFiles()
    keys = Fields(model.values, str(model.paths[0]))
    axes, found, problem = axes_of(keys, f"{architecture}.rope.dimension_sections", text), [], None
    for path in sorted(path for path in folder.glob("*.gguf") if "mmproj" in path.name.lower()):
        try:
            header = read_header(path)
            found.append((header.values.get("general.name"), _read(header, text, axes)))
        except CheckpointError as error:
            problem = problem or error
    if not found:
        if problem:
            raise problem
        return TowerFiles(absent=f"Its vision tower is a separate file. Put the model's mmproj*.gguf in {folder}.")
    found = [each for each in found if each[0] == model.values.get("general.name")] or found
    if len({str(name) for name, _ in found}) > 1:
        raise CheckpointError(f"{folder} has mmproj files of several models. Give each model a folder.")
    return max((files for _, files in found), key=lambda files: files.paths[0].stat().st_size)


def _read(header: Header, text: ModelSpec, axes: tuple[int, ...]) -> TowerFiles:
    path = header.paths[0]
    keys = Fields({key.removeprefix("clip.vision."): value for key, value in header.values.items()}, str(path))
    keys.require(
        keys.get("clip.projector_type", str) == "qwen3vl_merger", "clip.projector_type", "that is not Qwen3.5's"
    )
    spec = VisionSpec(
        depth=keys.size("block_count"),
        width=keys.size("embedding_length"),
        heads=keys.size("attention.head_count"),
        mlp_width=keys.size("feed_forward_length"),
        out_width=keys.size("projection_dim"),
        patch=keys.size("patch_size"),
        frames=2,
        merge=keys.size("spatial_merge_size", 2),
        positions=(keys.size("image_size") // keys.size("patch_size")) ** 2,
        axes=axes,
        mean=channel_values(keys, "image_mean"),
        std=channel_values(keys, "image_std"),
    )
    left, tensors, types = Unclaimed(header.entries, path, "GGUF header"), {}, decodable_types()
    for name, shape in checked(spec, text, str(path)).shapes().items():
        stored = name
        for ours, theirs in _NAMES.items():
            stored = stored.replace(ours, theirs)
        if len(shape) == 5:  # the converter has parted the two frames
            tensors[name] = [left.take(stored + end, (*shape[:2], *shape[3:]), types) for end in ("", ".1")]
        else:
            tensors[name] = [left.take(stored, shape, types)]
    left.refuse_all_but("$^", "Qwen3.5")
    return TowerFiles(spec, paths=header.paths, tensors=tensors)
