"""jitattn inside other libraries. Each module imports its library."""
