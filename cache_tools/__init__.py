"""A content-addressed store of build products. It knows nothing of attention, torch or the DSL."""
