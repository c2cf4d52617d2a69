"""Records and their statistics: plain data and functions, with no pytest and no torch."""
