"""The parser worker: token records in, events and results out."""
