"""A fitted classifier: corrector selection, serialization, prediction, evaluation, review and export."""
