"""Reading files as people save them, and writing so that a reader never sees half of one."""
