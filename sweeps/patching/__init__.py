"""`recipe.patch`: a recipe as a change to the user's script."""
