"""The checks that find faults which a GPU might hide.

The memories check their own bounds, and `sim.wait_states` checks the code for hazards.
"""
