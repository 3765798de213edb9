"""What is kept in the object store, who refers to it, and when it is deleted."""
