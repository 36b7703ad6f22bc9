"""The kernels that multiply quantised weights as they are stored."""
