"""Pages, block tables, the prefix index and the byte accounting over them."""
