"""The primitives as Triton kernels: single passes over the rows, and the solver loops of each regime."""
