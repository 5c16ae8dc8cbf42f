"""What an ATen call on a weft tensor does: it is recorded, run at once, or decomposed."""
