"""Users' models, from the forms in which they keep them."""
