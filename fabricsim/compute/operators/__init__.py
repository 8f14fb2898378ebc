"""Kernel times from tables of operator timings, for GPUs and engines that we cannot run ourselves."""
