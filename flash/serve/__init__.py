"""Serves adapters over the chat protocols, and checks those that are exported."""
