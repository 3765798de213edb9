"""From a user's files to tokenized rows: readers, dataset formats, splits and statistics. No torch."""
