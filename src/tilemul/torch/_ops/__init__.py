"""The operators, their derivatives, and the short way past them."""
