"""Tools around the engine, which imports none of them.

Checkpoints to try it on: `tiny`, `synthetic` and `random_adapter`. Whether it is right: `check` and `twins`. How fast
it is: `bench`, `context` and `bench.profile`. The notebooks' experiments: `studies`, `inside`, `thinking`, `drafting`,
`ranks` and `watermarks`. Their results are drawn by `plots` and `widgets`. Evals: `harness` and `compare`.
The chat widget's tree of turns is `conversation`, and `branch` continues a reply from one of its tokens.
"""

from qwlab.lab.compare import compare_models

__all__ = ["compare_models"]
