"""Which devices exist, and who may use them."""
