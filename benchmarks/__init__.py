"""Timings beside peers. docs/performance.md has the figures and says how to run these."""
