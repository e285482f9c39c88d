"""Shapes files: `document` reads the text, `schema` gives it meaning, and `plan` lists the artifacts."""
