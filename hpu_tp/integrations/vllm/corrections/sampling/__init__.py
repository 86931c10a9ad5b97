"""Samples each request by its own settings, in place of the runner's sampler.

The runner feeds vLLM's sampler from tables that are kept by slot. It leaves some of them out, mixes up others when
requests move, and draws from a seed for padding too. Here nothing is kept by slot, so all those faults go at once.
Where a release has mended one, the result is the same.
"""
