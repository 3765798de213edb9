"""What any part of Flash may need on a machine: settings, archives, secrets, redaction and processes."""
