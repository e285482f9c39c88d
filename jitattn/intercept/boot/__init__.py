"""Starts the cache in a program that knows nothing of jitattn."""
