"""Holds cases out of the training rows, so that nothing which the verdict asks has been trained on."""
