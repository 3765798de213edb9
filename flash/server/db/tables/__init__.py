"""The tables. A change to one needs a migration in db/migrations/versions/."""
