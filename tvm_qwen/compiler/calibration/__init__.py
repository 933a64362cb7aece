"""How large each input feature of a matrix runs on a text, which guides its rounding."""
