"""How DDP exchanges gradients."""
