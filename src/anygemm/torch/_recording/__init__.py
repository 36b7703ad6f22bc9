"""Records a module's method, and finds what can be fused in it."""
