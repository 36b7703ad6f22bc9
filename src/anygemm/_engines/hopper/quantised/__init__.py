"""The kernel for quantised weights, which it decodes in registers."""
