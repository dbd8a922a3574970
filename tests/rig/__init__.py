"""Made-up machines on which the vendors' real runtimes list GPUs. See docs/testing.md."""
