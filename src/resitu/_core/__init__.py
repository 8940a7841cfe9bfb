"""Arrays in, arrays out: no AnnData and no plotting."""
