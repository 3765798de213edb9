"""Examples and tokenized rows in Arrow tables, and the cache that holds them."""
