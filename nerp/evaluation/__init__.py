"""Convert predictions to the rows that a run records. Test labels are compared with predictions only here."""
