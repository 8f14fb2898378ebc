"""Inner loops over ranks and layers, which `packet/native/` compiles with the packet core.

They are plain Python that Numba accepts, and allocate nothing. Compiled, they check no bounds.
"""
