"""The search for each image's smallest breaking epsilon."""
