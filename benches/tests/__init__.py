"""Tests of the benchmarks themselves. They need no GPU."""
