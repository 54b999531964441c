"""Tools around the engine: random checkpoints, benchmarks and plots."""
