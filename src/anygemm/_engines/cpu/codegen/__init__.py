"""Vector code that all kernels share: conversions, loads, shuffles and multiply-adds."""
