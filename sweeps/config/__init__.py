"""The sweep file, checked and expanded to points."""
