"""Pure functions that choose instructions, layouts and schedules. Nothing here knows TIR."""
