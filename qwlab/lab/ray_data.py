"""Batch work on a Ray cluster: one engine in each actor. Ray Data does the scheduling and the retries."""

from typing import TYPE_CHECKING, Any

from qwlab.checks import whole
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import BudgetError, ConfigError, RequestError

if TYPE_CHECKING:
    import pyarrow
    import ray.data

COLUMNS = ("text", "reasoning", "tokens", "logprobs", "finish_reason", "error")


def generate(
    dataset: "ray.data.Dataset",
    config: Config | None = None,
    *,
    actors: int = 1,
    column: str = "prompt",
    batch_size: int = 256,
    **options: Any,
) -> "ray.data.Dataset":
    """The data set, lazily and in any order, with COLUMNS added. `column` holds strings, ids or messages.

    Each actor takes TENSOR_PARALLEL_SIZE GPUs of one machine, which Ray chooses. A refused prompt has an `error`.
    """
    try:
        import ray.data
    except ImportError:
        raise ConfigError('Ray is not installed: pip install "qwlab[ray]".') from None
    if not isinstance(dataset, ray.data.Dataset):
        raise RequestError(f"Expected a Ray data set, not {type(dataset).__name__}: try ray.data.from_items(...).")
    actors, batch_size = whole("actors", actors, 1), whole("batch_size", batch_size, 1)
    names = dataset.columns() or []
    if column not in names:
        raise RequestError(f"The data set has no column {column!r}, only {names}. Name its prompts with column=.")
    if taken := [name for name in COLUMNS if name in names]:
        raise RequestError(f"The answers would overwrite the columns {taken}. Use dataset.rename_columns first.")
    config = Config() if config is None else config
    ranks = config.tensor_parallel_size or 1
    on_gpu = config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources())
    config = config.replace(cuda_visible_devices=None, tensor_parallel_size=ranks, device="cuda" if on_gpu else "cpu")
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=(config, column, options),
        compute=ray.data.ActorPoolStrategy(size=actors),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=ranks,
        num_gpus=ranks if on_gpu else 0,
    )


class _Actor:
    def __init__(self, config: Config, column: str, options: dict[str, Any]) -> None:
        self._engine, self._column, self._options = InferenceEngine(config).initialize(), column, options

    def __call__(self, table: "pyarrow.Table") -> "pyarrow.Table":
        import pyarrow as pa

        self._engine.batch([], progress=False, **self._options)  # wrong options end the job; wrong prompts do not
        answers = self._answer(table[self._column].to_pylist())
        # Stated, or a batch with no errors would get another schema than a batch with some.
        kinds = {"tokens": pa.list_(pa.int32()), "logprobs": pa.list_(pa.float32())}
        for name in COLUMNS:
            values = pa.array([each.get(name) for each in answers], kinds.get(name, pa.string()))
            table = table.append_column(name, values)
        return table

    def _answer(self, prompts: list[Any]) -> list[dict[str, Any]]:
        try:
            return [vars(each) for each in self._engine.batch(prompts, progress=False, **self._options)]
        except (RequestError, BudgetError) as error:  # every one was refused, each for a reason of its own
            if len(prompts) > 1:
                return [self._answer([prompt])[0] for prompt in prompts]
            return [{"text": "", "reasoning": "", "tokens": [], "finish_reason": "abort", "error": str(error)}]
