"""From a fabric's keys to the core's record of it."""
