"""The benchmark suite: real models with random weights, on generated data.

Libraries are imported inside the functions, so that collecting the suite imports none of them.
"""
