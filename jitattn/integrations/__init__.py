"""jitattn inside other libraries. Each folder or module imports its library."""
