"""What the tests of the native kernels share."""
