"""The pages of the manual that are generated from the code. `make reference` writes them."""
