"""What the switches for video models share."""
