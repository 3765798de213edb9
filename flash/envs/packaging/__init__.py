"""Chooses the files of an environment that ship, and packs them."""
