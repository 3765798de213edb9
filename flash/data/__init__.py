"""From a user's files to tokenized rows, without torch. The pipeline, in order:

sources (finds the files), readers/ (records), formats/ (conversations), task (examples), splits/ (held-out cases),
tokenizing (rows, kept in tables/), then defaults, warnings and statistics. `prepare` runs it from the examples on.
"""
