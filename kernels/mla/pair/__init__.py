"""MLA on a pair of SM100's thread blocks, for 128 query rows. `sm100.py` has the design."""
