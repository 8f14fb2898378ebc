"""The compiled packet core. It knows messages, never collectives or models.

`core/` holds the mechanisms, a file each. `native/` compiles and loads them. The other files size and drive them.
"""
