"""What the precision lever is made of."""
