"""The notebook's objects: what a cell reaches, how it travels, and how changes come home."""
