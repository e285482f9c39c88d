"""Runs the PTX of an sm_100a kernel on Hopper, to test it. Only a compile worker imports this.

rewrite.py  replaces the instructions that Hopper lacks, mostly by calls
tcgen05.cu  the functions that those calls reach: tensor memory, the MMA and their checks
waits.py    names and numbers the waits, so that a launch can drop one
image.py    assembles the result, and has the link put it in the place of the kernel's own image
shim.c      that swap, and the settings
"""
