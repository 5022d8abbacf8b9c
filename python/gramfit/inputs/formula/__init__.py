"""Formulas: from text to terms, and from terms to column blocks. No part is run as Python code."""
