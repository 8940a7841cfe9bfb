"""The AnnData boundary: reading cells and atlases, and storing results."""
