"""The methods. They never import each other."""
