"""The Program of a step or a trace, and the two ways to run it: as arithmetic over arrays, and as events."""
