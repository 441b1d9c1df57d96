"""Turn comparison scores into a decision. Pure functions of numbers: no model, gallery or database."""
