"""Shapes files: `document` reads the text, `schema` gives it meaning, and `needs` lists the artifacts."""
