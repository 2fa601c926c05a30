"""One training loop; a method is a head plus a loss."""
