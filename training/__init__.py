"""How the demo's miniature model is made and measured. Not part of the installed package."""
