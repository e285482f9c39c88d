"""What the bucket rules need to know about architectures."""

# These have no wgmma kernel, and 227 KiB of shared memory where the others have 99 or 163.
LARGE_SHARED_MEMORY = ("sm100", "sm103")
# These cannot overlap a launch with the end of the one before it.
BEFORE_HOPPER = ("sm80", "sm86", "sm89")
