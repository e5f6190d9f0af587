"""Learning runs and timings. Run each as ``python -m benchmarks.<name>``; see docs/benchmarks.md."""
