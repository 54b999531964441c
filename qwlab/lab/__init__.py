"""Tools around the engine, which imports none of them.

Checkpoints to try it on: `tiny`, `synthetic` and `random_adapter`.
Whether it is right: `check` and `twins`. Evals: `harness` and `compare`. Batch work on a cluster: `ray_data`.
How fast it is: `bench`, `context`, `serving_bench`, and `peers` for other engines.
The notebooks' experiments: `studies`, `inside`, `thinking`, `drafting`, `ranks` and `watermarks`. `fitting` suits their
settings to a model, `texts` gives them prompts, and `record` makes the traces that they open with.
Results: `stored` saves them, `frames` and `describe` put replies in tables and words, and `plots` and `widgets` draw.
The chat widget's tree of turns is `conversation`, and `branch` continues a reply from one of its tokens.
"""

from qwlab.lab.compare import compare_models

__all__ = ["compare_models"]
