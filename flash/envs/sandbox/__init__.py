"""Runs Python that a model wrote, under Landlock and seccomp, which need no privileges and so work in a container."""
