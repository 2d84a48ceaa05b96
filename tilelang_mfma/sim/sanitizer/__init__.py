"""The checks that find faults which a GPU might hide. Bounds are checked by the memories."""
