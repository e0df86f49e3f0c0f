"""Graphs of confusable classes: their construction, validation, editing and storage."""
