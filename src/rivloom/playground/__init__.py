"""A local page that shows each stage of a compilation."""
