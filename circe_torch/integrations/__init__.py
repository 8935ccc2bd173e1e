"""Adapters for causal-discovery libraries: ``causallearn``, ``pgmpy`` and ``dowhy``."""
