"""What the released commit, 181e5b5, stored and documented still works. recording/record.sh writes the fixtures."""
