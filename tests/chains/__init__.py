"""A fuzzer for the hot path: random chains of operators, compiled as users get them."""
