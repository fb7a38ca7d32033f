"""The workloads: one module for each op, named after it. `dispatcher.bench.row` says what it holds."""
